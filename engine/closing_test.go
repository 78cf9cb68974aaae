package engine_test

import (
	"errors"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/tile"
)

func TestOnEventClosesAFlowOfAClosingEngine(t *testing.T) {
	var b *bench
	var f *engine.Flow
	closed := make(chan error, 1)
	b = newBench(t, engine.Config{OnEvent: func(engine.Event) { closed <- errors.Join(b.Close(), f.Close()) }})
	f = b.add(1, func(*tile.Batch) { panic("boom") })
	b.send(1)
	b.check(b.Start())
	testutil.Eventually(t, "OnEvent to return", func() bool { return len(closed) > 0 })
	b.check(<-closed)
}

func TestAFlowClosedByItsFirstBatchIsFlushed(t *testing.T) {
	b := newBench(t, engine.Config{})
	var f *engine.Flow
	var flushes atomic.Int32
	f, err := b.AddFlow(engine.FlowConfig{Rule: flow.Rule{Port: 1}, FlushInterval: 1 << 60, NewHandler: always(func(batch *tile.Batch) {
		if len(batch.Packets()) == 0 {
			flushes.Add(1)
		} else if err := f.Close(); err != nil {
			t.Error(err)
		}
	})})
	b.check(err)
	b.send(1)
	b.check(b.Start())
	b.awaitReceived(1)
	b.check(b.Close())
	if n := flushes.Load(); n != 1 {
		t.Errorf("%d empty batches, want 1", n)
	}
}

func TestCloseOutlastsAHandlerThatEndsItsGoroutine(t *testing.T) {
	b := newBench(t, engine.Config{})
	var flushes atomic.Int32
	for port := range uint16(2) {
		_, err := b.AddFlow(engine.FlowConfig{Rule: flow.Rule{Port: port + 1}, FlushInterval: 1 << 60, NewHandler: always(func(*tile.Batch) {
			flushes.Add(1)
			runtime.Goexit()
		})})
		b.check(err)
	}
	b.check(b.Start())
	b.check(b.Close())
	if n := flushes.Load(); n != 2 {
		t.Errorf("%d flows got their last batch, want 2", n)
	}
}
