package mcp

import (
	"slices"
	"sync"
)

// A noted is part of every result. Its notes tell the model what the rest of the result does not.
type noted struct {
	Notes []string `json:"notes,omitempty"`
}

func (n *noted) note(texts ...string) { n.Notes = append(n.Notes, texts...) }

// pendingNotes wait for the next result of any tool.
type pendingNotes struct {
	mu    sync.Mutex
	texts []string
}

// add ignores a text that is empty, or is waiting already.
func (p *pendingNotes) add(text string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if text != "" && !slices.Contains(p.texts, text) {
		p.texts = append(p.texts, text)
	}
}

func (p *pendingNotes) take() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	texts := p.texts
	p.texts = nil
	return texts
}
