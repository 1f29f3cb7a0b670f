package auth

import (
	"fmt"
	"sync"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// Allowances bound what one caller can have the daemon hold at once, so that it cannot take another's share.
// Jobs are counted apart from messages, so that a caller whose jobs are at the bound can still cancel them.
// So are Ports, which count published ports and the connections to them.
type Allowances struct{ Connections, Messages, Jobs, Ports *Allowance }

// NewAllowances returns allowances that follow the configuration.
func NewAllowances(current func() *config.Config) Allowances {
	bytes := func(hint, what string) *Allowance {
		return newAllowance(func() int64 { return current().Callers.MaxHeldMB << 20 }, func(bound int64) *rpc.Error {
			return overAllowance("callers.max_held_mb", hint, fmt.Sprintf("%s would hold more than %d MiB", what, bound>>20))
		})
	}
	connections := func() int64 { return int64(current().Callers.MaxConnections) }
	return Allowances{
		Connections: newAllowance(connections, func(bound int64) *rpc.Error {
			return overAllowance("callers.max_connections", "close some, or send several calls on one", fmt.Sprintf("you have %d connections open", bound))
		}),
		Ports: newAllowance(connections, func(bound int64) *rpc.Error {
			return overAllowance("callers.max_connections", "unpublish a port, or close some", fmt.Sprintf("you have %d published ports and connections to them", bound))
		}),
		Messages: bytes("read the replies that wait, or make fewer calls at once", "your calls and unread replies"),
		Jobs:     bytes("call again when a job has ended, or send files as a directory", "the requests of your unfinished jobs"),
	}
}

func overAllowance(setting, hint, what string) *rpc.Error {
	return fault.With(fault.New(rpc.CodeQueueFull, hint, "%s (%s)", what, setting), "limit", setting)
}

// An Allowance counts one kind of resource for each caller.
type Allowance struct {
	bound   func() int64
	refusal func(bound int64) *rpc.Error

	mu   sync.Mutex
	held map[store.Caller]int64
}

func newAllowance(bound func() int64, refusal func(int64) *rpc.Error) *Allowance {
	return &Allowance{bound: bound, refusal: refusal, held: map[store.Caller]int64{}}
}

// A Hold is what one connection, message or job has taken of an Allowance. It is safe for concurrent use.
type Hold struct {
	allowance *Allowance
	account   store.Caller
	taken     int64 // guarded by the allowance's mutex
}

// Hold returns a Hold that has taken nothing yet.
func (a *Allowance) Hold(caller Caller) *Hold { return &Hold{allowance: a, account: caller.Account()} }

// Take adds n to the Hold, or refuses at once.
func (h *Hold) Take(n int) *rpc.Error {
	a, bound := h.allowance, h.allowance.bound()
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.held[h.account]+int64(n) > bound {
		return a.refusal(bound)
	}
	a.held[h.account] += int64(n)
	h.taken += int64(n)
	return nil
}

// Release gives back all that the Hold has taken.
func (h *Hold) Release() {
	a := h.allowance
	a.mu.Lock()
	defer a.mu.Unlock()
	a.held[h.account] -= h.taken
	h.taken = 0
	if a.held[h.account] == 0 {
		delete(a.held, h.account)
	}
}
