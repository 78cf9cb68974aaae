package main

import (
	"io"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

func TestEachLogLineIsWrittenOrCounted(t *testing.T) {
	r, w := io.Pipe()
	lost := 0
	q := &logQueue{out: w, reportLoss: func(lines int) { lost += lines }}
	const lines = 4000
	line := strings.Repeat("x", 1023) + "\n"
	for range lines {
		testutil.Must(io.WriteString(q, line))
	}
	drained := q.drained
	go func() {
		<-drained
		w.Close()
	}()
	written := strings.Count(string(testutil.Must(io.ReadAll(r))), line)
	if lost == 0 || written+lost != lines {
		t.Errorf("%d lines were written and %d counted, of %d", written, lost, lines)
	}
}
