package mem

import (
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// A mapper counts live mappings, and refuses those with certain flags.
type mapper struct{ live, refused int }

func (m *mapper) Mmap(fd int, offset int64, length, prot, flags int) ([]byte, error) {
	if flags&(m.refused|unix.MAP_HUGETLB) != 0 {
		return nil, unix.ENOMEM
	}
	m.live++
	return unix.Mmap(fd, offset, length, prot, flags)
}

func (m *mapper) Munmap(b []byte) error {
	m.live--
	return unix.Munmap(b)
}

func TestRegionsAreAligned(t *testing.T) {
	m, page := new(mapper), os.Getpagesize()
	for align, mapRegion := range map[int]func(Mapper, int) (*Region, error){page: Map, hugePage: MapHuge} {
		for _, size := range []int{1, page, hugePage + 1} {
			r, err := mapRegion(m, size)
			if err != nil {
				t.Fatal(err)
			}
			if r.Bytes[size-1] = 1; len(r.Bytes) != RoundUp(size, page) || Addr(r.Bytes)%uintptr(align) != 0 || r.Pages == HugePages {
				t.Errorf("%d bytes gave %d of %s pages at %#x", size, len(r.Bytes), r.Pages, Addr(r.Bytes))
			}
			if err := r.Close(); err != nil || m.live != 0 {
				t.Errorf("%d mappings are left: %v", m.live, err)
			}
		}
		if _, err := mapRegion(&mapper{refused: unix.MAP_PRIVATE}, 1); !errors.Is(err, unix.ENOMEM) || !strings.Contains(err.Error(), "smaller ring") {
			t.Errorf("without memory: %v", err)
		}
	}
}

const stride, queued, spares = 192, 4, 3

func newPool(t *testing.T, m *mapper) *Pool {
	r, err := Map(m, stride*(queued+spares))
	if err != nil {
		t.Fatal(err)
	}
	return NewPool(r, stride, queued, spares)
}

func release(p *Pool, t Ticket) { p.Release(1, func(int) Ticket { return t }) }

func TestAFrameHasOneOwner(t *testing.T) {
	m, random := new(mapper), rand.New(rand.NewPCG(11, 12))
	p := newPool(t, m)
	var ring, held []uintptr
	var tickets, used []Ticket
	for i := range queued {
		ring = append(ring, p.Frame(i))
	}
	for range 10_000 {
		switch op := random.IntN(3); {
		case op == 0:
			spare, ok := p.Spare()
			if ok != (len(held) < spares) || slices.Contains(ring, spare) || slices.Contains(held, spare) {
				t.Fatalf("spare %#x, %v, with %x queued and %x held", spare, ok, ring, held)
			}
			if slot := random.IntN(queued); ok {
				held, tickets = append(held, ring[slot]), append(tickets, p.Hold(ring[slot]+stride-1))
				ring[slot] = spare
			}
		case op == 1 && len(held) > 0:
			i := random.IntN(len(held))
			release(p, tickets[i])
			used, held, tickets = append(used, tickets[i]), slices.Delete(held, i, i+1), slices.Delete(tickets, i, i+1)
		case len(used) > 0:
			release(p, used[random.IntN(len(used))])
		}
	}
	p.Release(len(tickets), func(i int) Ticket { return tickets[i] })
	if err := p.Close(); err != nil || m.live != 0 {
		t.Errorf("%d mappings are left: %v", m.live, err)
	}
}

func TestHeldFramesOutliveClose(t *testing.T) {
	m := new(mapper)
	p := newPool(t, m)
	var tickets []Ticket
	for i := range spares {
		p.Spare()
		tickets = append(tickets, p.Hold(p.Frame(i)))
	}
	if err := p.Close(); err != nil || m.live != 1 {
		t.Fatalf("%d mappings after Close: %v", m.live, err)
	}
	var holders sync.WaitGroup
	for i, ticket := range tickets {
		holders.Go(func() {
			*At[byte](p.Frame(i)) = 1
			release(p, ticket)
			release(p, ticket)
		})
	}
	if holders.Wait(); m.live != 0 {
		t.Errorf("%d mappings after the last release", m.live)
	}
}
