package network

import "sync"

// pending holds the SYNs that are being answered. A SYN that is sent again equals the first.
type pending struct {
	mu   sync.Mutex
	syns map[segment]bool
}

// add reports whether the SYN is new, and there was room for it.
func (p *pending) add(syn segment) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.syns[syn] || len(p.syns) == maxPending {
		return false
	}
	p.syns[syn] = true
	return true
}

func (p *pending) has(syn segment) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.syns[syn]
}

func (p *pending) remove(syn segment) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.syns, syn)
}
