package kind

import (
	"math/bits"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/tile"
)

// A Selection has a bit for each packet of a batch.
type Selection uint64

const _ = Selection(1 << (backend.BurstSize - 1))

// All selects every packet of a batch.
func All(b *tile.Batch) Selection { return 1<<len(b.Packets()) - 1 }

// Len returns the number of packets.
func (s Selection) Len() int { return bits.OnesCount64(uint64(s)) }

// First returns the index of the first packet.
func (s Selection) First() int { return bits.TrailingZeros64(uint64(s)) }

// Rest returns all but the first packet.
func (s Selection) Rest() Selection { return s & (s - 1) }

// A Feed is one flow on one tile.
type Feed struct {
	Flow string
	Tile int
	// Last says that nobody reads the packets afterwards, so their frames may be rewritten.
	Last bool
}

// A Handler takes some of a batch's packets.
type Handler func(b *tile.Batch, which Selection)

// A Selective output can take a part of a batch, as sample= and rate= require.
type Selective interface {
	// NewSelectiveHandler is NewHandler for a part of each batch. It never returns nil.
	NewSelectiveHandler(Feed) Handler
}

// An InPlace output may send packets in the frames that brought them, if it is
// its flow's last. So it is given that place.
type InPlace interface {
	SendsInPlace() bool
}

// Whole returns a handler that gives an output all of each batch.
func Whole(o Selective, f Feed) tile.Handler {
	h := o.NewSelectiveHandler(f)
	return func(b *tile.Batch) { h(b, All(b)) }
}
