package e2b

import (
	"cmp"
	"net/http"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

// cpuWindow is the time over which the share of the CPUs is measured.
const cpuWindow = 200 * time.Millisecond

type sample struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int64     `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"`
	MemUsed       int64     `json:"memUsed"`
	MemTotal      int64     `json:"memTotal"`
	// MemCache is the part of MemUsed that caches take, which is none.
	MemCache  int64 `json:"memCache"`
	DiskUsed  int64 `json:"diskUsed"`
	DiskTotal int64 `json:"diskTotal"`
}

// metrics answers with one sample of the present. To keep a history would mean waking every idle sandbox.
func (x exchange) metrics() error {
	query, err := x.query("start", "end")
	if err != nil {
		return err
	}
	ctx, now := x.r.Context(), time.Now().UTC().Truncate(time.Second)
	start, errStart := number(query, "start", 0)
	end, errEnd := number(query, "end", now.Unix())
	b, err := x.load(ctx, x.id())
	if err := cmp.Or(errStart, errEnd, err); err != nil {
		return err
	}
	if !b.isAwake() || now.Unix() < start-1 || now.Unix() > end+1 { // A client's "now" is rounded, and has taken time to come here.
		return reply(x, http.StatusOK, []sample{})
	}
	before, err := ask[rpc.SandboxLoad](ctx, x.call, "sandbox.measure", rpc.SandboxIDParams{ID: b.ID})
	if err != nil {
		return err
	}
	began := time.Now()
	time.Sleep(cpuWindow)
	load, err := ask[rpc.SandboxLoad](ctx, x.call, "sandbox.measure", rpc.SandboxIDParams{ID: b.ID})
	if err != nil {
		return err
	}
	share := float64(load.CPUMS-before.CPUMS) / float64(time.Since(began).Milliseconds()**b.Limits.CPUCount)
	return reply(x, http.StatusOK, []sample{{
		Timestamp: now, TimestampUnix: now.Unix(), CPUCount: *b.Limits.CPUCount, CPUUsedPct: 100 * min(max(share, 0), 1),
		MemUsed: load.MemoryBytes, MemTotal: *b.Limits.MemoryMB << 20, DiskUsed: load.DiskBytes, DiskTotal: *b.Limits.DiskMB << 20,
	}})
}
