// Package sources counts packets by flow and source address, in bounded memory,
// and lists them through the control socket.
package sources

import (
	"encoding/binary"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/millrace-io/millrace/internal/app/control"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/tile"
)

// The number of entries in each tile's table.
const (
	DefaultSize = 1 << 16
	MaxSize     = 1 << 24
)

// Counts are packets and their payload bytes.
type Counts struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}

func (c *Counts) add(more Counts) {
	c.Packets += more.Packets
	c.Bytes += more.Bytes
}

// A Tracker has a table for each tile.
type Tracker struct {
	size  int
	began time.Time

	mu      sync.Mutex // handlers never take it
	tables  map[int]*table
	numbers map[string]uint32 // of flows, by name; a name that comes back carries on
}

// NewTracker returns a tracker with room for size sources on each tile.
func NewTracker(size int) *Tracker {
	return &Tracker{size: size, began: time.Now(), tables: map[int]*table{}, numbers: map[string]uint32{}}
}

// NewHandler returns the handler for one flow on one tile. It must run before any
// that rewrites the packets.
func (t *Tracker) NewHandler(flow string, tileID int) tile.Handler {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.tables[tileID] == nil {
		t.tables[tileID] = newTable(t.size)
	}
	number, known := t.numbers[flow]
	if !known {
		number = uint32(len(t.numbers))
		t.numbers[flow] = number
	}
	table := t.tables[tileID]
	// Not Batch.Time: a card's clock need not agree with the host's.
	return func(b *tile.Batch) { table.addPackets(number, (*loop.Batch)(b).Descs(), time.Since(t.began)) }
}

// Command is the control command that Serve answers.
const Command = "sources"

// A page is one message of the answer. Each tile's entries are sent as they are
// read, and the client adds them up, so a listing costs the daemon little memory.
type page struct {
	Sources   []Source `json:"sources"`
	Untracked Counts   `json:"untracked"`
}

// pageSize keeps a page within control.MaxMessage, even if each flow's name is of
// the greatest length and is escaped throughout.
const pageSize = 32

// Serve sends the sources of the named flows.
func (t *Tracker) Serve(c *control.Conn, flows []string) error {
	names := map[uint32]string{}
	t.mu.Lock()
	tables := slices.Collect(maps.Values(t.tables))
	for _, name := range flows {
		if number, known := t.numbers[name]; known {
			names[number] = name
		}
	}
	t.mu.Unlock()

	now := time.Now()
	began := now.Add(-now.Sub(t.began)).UTC() // by today's clock, which may have been set since
	var next page
	for _, table := range tables {
		untracked, err := table.each(func(e *entry) error {
			name, wanted := names[e.flow]
			if !wanted {
				return nil
			}
			next.Sources = append(next.Sources, Source{Flow: name, Address: e.address(), Counts: e.Counts, FirstSeen: began.Add(e.first), LastSeen: began.Add(e.last)})
			if len(next.Sources) < pageSize {
				return nil
			}
			err := c.Send(Command, next)
			next = page{Sources: next.Sources[:0]}
			return err
		})
		if err != nil {
			return err
		}
		next.Untracked.add(untracked)
	}
	return c.Send(Command, next)
}

func (k key) address() netip.Addr {
	var addr [16]byte
	binary.BigEndian.PutUint64(addr[:8], k.high)
	binary.BigEndian.PutUint64(addr[8:], k.low)
	return netip.AddrFrom16(addr).Unmap()
}
