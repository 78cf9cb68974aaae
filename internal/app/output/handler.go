package output

import (
	"slices"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/tile"
)

// NewHandler returns the handler that gives one flow's packets, on one tile, to
// all of its outputs. One that can send in the received frame runs last.
func NewHandler(outputs []Output, flow string, tileID int) tile.Handler {
	var last Output
	if i := slices.IndexFunc(outputs, sendsInPlace); i >= 0 {
		last = outputs[i]
	}
	var handlers []tile.Handler
	for _, o := range outputs {
		if o == last {
			continue
		}
		if h := o.NewHandler(flow, tileID); h != nil {
			handlers = append(handlers, h)
		}
	}
	if last != nil {
		handlers = append(handlers, kind.Whole(last.(kind.Selective), kind.Feed{Flow: flow, Tile: tileID, Last: true}))
	}
	if len(handlers) == 1 {
		return handlers[0]
	}
	return func(b *tile.Batch) {
		for _, h := range handlers {
			h(b)
		}
	}
}

func sendsInPlace(o Output) bool {
	inPlace, ok := o.(kind.InPlace)
	return ok && inPlace.SendsInPlace()
}
