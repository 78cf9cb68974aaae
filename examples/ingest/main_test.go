package main

import (
	"sync/atomic"
	"testing"

	"github.com/millrace-io/millrace/tile/tiletest"
)

func TestCountLines(t *testing.T) {
	var lines atomic.Int64
	tiletest.New(t, countLines(&lines)).Deliver(
		tiletest.Packet{Payload: []byte("one\ntwo\n")},
		tiletest.Packet{Payload: []byte("three\nand a half")},
	)
	if got := lines.Load(); got != 3 {
		t.Errorf("counted %d lines, want 3", got)
	}
}
