package main

import (
	"bytes"
	"crypto/sha256"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/tile/tiletest"
)

func burst(n int) []tiletest.Packet {
	return slices.Repeat([]tiletest.Packet{{Payload: []byte("hello")}}, n)
}

// finish has one worker do all that waits, and returns how many right answers it gave.
func finish(p *pool, delay time.Duration) (answered int) {
	want := sha256.Sum256([]byte("hello"))
	p.work(func(answers ...engine.Message) (int, error) {
		time.Sleep(delay)
		for _, m := range answers {
			if bytes.Equal(m.Payload, want[:]) {
				answered++
			}
		}
		return len(answers), nil
	})
	return answered
}

func TestASlowWorkerLosesNothingOfABurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, answered := newPool(), make(chan int)
		go func() { answered <- finish(p, maxWait/2) }()
		tl := tiletest.New(t, p.newHandler(0))
		tl.KeepLimit = keepLimit
		result := tl.Deliver(burst(10_000)...)
		close(p.full)
		if n := <-answered; n != 10_000 || len(result.Drops) > 0 {
			t.Errorf("answered %d, and dropped %v", n, result.Drops)
		}
	})
}

func TestWhatCannotBeKeptOrHandedOverIsCounted(t *testing.T) {
	for _, limit := range []int{keepLimit, 10} {
		synctest.Test(t, func(t *testing.T) {
			p := newPool()
			tl := tiletest.New(t, p.newHandler(0))
			tl.KeepLimit = limit
			result := tl.Deliver(burst(limit + 100)...)
			close(p.full)
			if n := finish(p, 0); n != limit || result.Delivered != limit || result.Drops[engine.DropShed] != 100 {
				t.Errorf("answered %d of %d, and dropped %v", n, result.Delivered, result.Drops)
			}
		})
	}
}
