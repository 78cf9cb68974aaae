package mem

import (
	"math"
	"testing"
)

func TestTicketsWrap(t *testing.T) {
	p := newPool(t, new(mapper))
	defer p.Close()
	for i := range p.releases {
		p.releases[i] = math.MaxUint32 - 1
	}
	var used []Ticket
	for frame := p.Frame(0); len(used) < 10*spares; {
		spare, ok := p.Spare()
		ticket := p.Hold(frame)
		for _, old := range used {
			release(p, old)
		}
		before := len(p.spare) + len(p.returned)
		if release(p, ticket); !ok || before != spares-1 || len(p.spare)+len(p.returned) != spares {
			t.Fatalf("%v: %d spares before its release, and %d after", ticket, before, len(p.spare)+len(p.returned))
		}
		frame, used = spare, append(used, ticket)
	}
}
