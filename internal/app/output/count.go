package output

import (
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/tile"
)

// count leaves the counting to the engine, unless it is given only some of the packets.
type count struct {
	shaped bool
	given  atomic.Uint64
}

func newCount(env kind.Env) Output { return &count{shaped: env.Shaped()} }

func (*count) NewHandler(string, int) tile.Handler { return nil }
func (*count) Commit()                             {}
func (*count) Close() error                        { return nil }

func (c *count) NewSelectiveHandler(kind.Feed) kind.Handler {
	return func(_ *tile.Batch, which kind.Selection) { c.given.Add(uint64(which.Len())) }
}

func (c *count) Stats() Stats {
	if !c.shaped {
		return Stats{}
	}
	return Stats{Sent: c.given.Load(), Drops: map[string]uint64{}}
}
