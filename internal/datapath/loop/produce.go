package loop

import (
	"time"

	"github.com/millrace-io/millrace/internal/datapath/send"
)

// A Producer makes packets to send, between two turns of its tile's loop.
type Producer interface {
	// Produce queues a batch at most, and returns how long the tile may sleep.
	Produce(s *send.Sender) (idle time.Duration)
}

// Sender returns the tile's sender. Use it only through Do.
func (t *Tile) Sender() *send.Sender { return t.cfg.Sender }

// SetProducer gives the tile a producer, or none. Call it through Do.
func (t *Tile) SetProducer(p Producer) { t.producer, t.nextProduce = p, 0 }

// produce keeps the tile awake if more is due at once.
func (t *Tile) produce() (mustPoll bool) {
	if t.producer == nil {
		return false
	}
	idle := t.producer.Produce(t.cfg.Sender)
	t.nextProduce = t.lastPoll + idle
	return idle <= 0
}
