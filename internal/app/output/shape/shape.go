// Package shape leaves out some of an output's packets on purpose, by sample= and rate=.
package shape

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/tile"
)

// The keys of Stats.Skipped.
const (
	bySample = "sample"
	byRate   = "rate"
)

// An Inner output is one that can be shaped.
type Inner interface {
	kind.Output
	kind.Selective
}

// An Output gives another a part of its packets. It samples first, and limits
// the rate of what is left.
type Output struct {
	Inner
	sample int
	bucket *bucket // nil without rate=
	// packetTime makes a replay's result follow the capture's times, and not the clock.
	packetTime bool
	start      time.Time

	mu    sync.Mutex // no handler takes it
	tiles map[int]*tileState
}

// A tileState is written by one tile, for all its flows.
type tileState struct {
	toSkip int // before the next sample
	tokens int // taken from the bucket, and not yet spent

	skippedBySample, skippedByRate atomic.Uint64

	_ [96]byte // keeps other tiles' states off its cache lines
}

// New shapes an output as env says.
func New(inner Inner, env kind.Env) *Output {
	o := &Output{Inner: inner, sample: env.Sample, packetTime: env.Lossless, start: time.Now(), tiles: map[int]*tileState{}}
	if env.Rate > 0 {
		o.bucket = newBucket(env.Rate)
	}
	return o
}

func (o *Output) stateOf(tileID int) *tileState {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.tiles[tileID] == nil {
		o.tiles[tileID] = new(tileState)
	}
	return o.tiles[tileID]
}

// SendsInPlace implements kind.InPlace.
func (o *Output) SendsInPlace() bool {
	inPlace, ok := o.Inner.(kind.InPlace)
	return ok && inPlace.SendsInPlace()
}

// NewHandler implements kind.Output.
func (o *Output) NewHandler(flow string, tileID int) tile.Handler {
	return kind.Whole(o, kind.Feed{Flow: flow, Tile: tileID})
}

// NewSelectiveHandler implements kind.Selective.
func (o *Output) NewSelectiveHandler(f kind.Feed) kind.Handler {
	next, state := o.Inner.NewSelectiveHandler(f), o.stateOf(f.Tile)
	return func(b *tile.Batch, which kind.Selection) {
		if o.sample > 1 {
			which = narrow(which, state.sample(which, o.sample), &state.skippedBySample)
		}
		switch {
		case o.bucket == nil:
		case o.packetTime:
			which = narrow(which, o.limitByPacketTime(b, which), &state.skippedByRate)
		default:
			which = narrow(which, o.limit(state, which), &state.skippedByRate)
		}
		if which != 0 {
			next(b, which)
		}
	}
}

// narrow counts the packets that were not kept, and returns those that were.
func narrow(given, kept kind.Selection, skipped *atomic.Uint64) kind.Selection {
	if kept != given {
		skipped.Add(uint64((given &^ kept).Len()))
	}
	return kept
}

// sample keeps the tile's first packet, and every nth after it.
func (s *tileState) sample(which kind.Selection, n int) (kept kind.Selection) {
	for s.toSkip < which.Len() {
		which = withoutFirst(which, s.toSkip)
		kept |= 1 << which.First()
		which = which.Rest()
		s.toSkip = n - 1
	}
	s.toSkip -= which.Len()
	return kept
}

func withoutFirst(which kind.Selection, n int) kind.Selection {
	for range n {
		which = which.Rest()
	}
	return which
}

// limit keeps as many packets as the tile has tokens for. It goes to the shared
// bucket at most once a batch, and takes enough for a millisecond.
func (o *Output) limit(s *tileState, which kind.Selection) kind.Selection {
	wanted := which.Len()
	if s.tokens < wanted {
		s.tokens += o.bucket.take(time.Since(o.start), max(wanted-s.tokens, o.bucket.lease))
	}
	spent := min(wanted, s.tokens)
	s.tokens -= spent
	if spent == wanted {
		return which
	}
	return which &^ withoutFirst(which, spent)
}

func (o *Output) limitByPacketTime(b *tile.Batch, which kind.Selection) (kept kind.Selection) {
	for ; which != 0; which = which.Rest() {
		i := which.First()
		if o.bucket.takeAt(b.Time(&b.Packets()[i])) {
			kept |= 1 << i
		}
	}
	return kept
}

// Stats adds what was left out to the inner output's counts.
func (o *Output) Stats() kind.Stats {
	var sampled, limited uint64
	o.mu.Lock()
	for _, state := range o.tiles {
		sampled += state.skippedBySample.Load()
		limited += state.skippedByRate.Load()
	}
	o.mu.Unlock()
	s := o.Inner.Stats()
	s.Skipped = map[string]uint64{}
	if o.sample > 1 {
		s.Skipped[bySample] = sampled
	}
	if o.bucket != nil {
		s.Skipped[byRate] = limited
	}
	return s
}
