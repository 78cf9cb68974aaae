package output

import (
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/gen/stamp"
	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/tile"
)

const verifyLogInterval = 5 * time.Second

// verify checks the sequence numbers of millrace gen.
type verify struct {
	tracker  stamp.Tracker
	log      *zap.Logger
	stop     chan struct{}
	stopping sync.Once
	logging  sync.WaitGroup
}

func newVerify(env kind.Env) Output {
	return &verify{log: env.Log, stop: make(chan struct{})}
}

func (v *verify) Commit() { v.logging.Go(v.logChanges) }

func (v *verify) NewHandler(flow string, tileID int) tile.Handler {
	return kind.Whole(v, kind.Feed{Flow: flow, Tile: tileID})
}

func (v *verify) NewSelectiveHandler(kind.Feed) kind.Handler {
	recorder := &stamp.Recorder{Tracker: &v.tracker}
	return func(b *tile.Batch, which kind.Selection) {
		packets := b.Packets()
		for ; which != 0; which = which.Rest() {
			recorder.Record(packets[which.First()].Payload())
		}
		recorder.Done()
	}
}

func (v *verify) Stats() Stats {
	c := v.tracker.Counts()
	return Stats{Sent: c.Unique + c.Duplicates + c.Late + c.Untracked + c.Unstamped, Drops: map[string]uint64{}, Sequence: &c}
}

func (v *verify) logChanges() {
	tick := time.NewTicker(verifyLogInterval)
	defer tick.Stop()
	for last := (stamp.Counts{}); ; {
		select {
		case <-v.stop:
			v.log.Info("verified", zap.Reflect("sequence", v.tracker.Counts()))
			return
		case <-tick.C:
		}
		if c := v.tracker.Counts(); c != last {
			v.log.Info("verified so far", zap.Reflect("sequence", c))
			last = c
		}
	}
}

func (v *verify) Close() error {
	v.stopping.Do(func() { close(v.stop) })
	v.logging.Wait()
	return nil
}
