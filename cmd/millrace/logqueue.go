package main

import (
	"bytes"
	"io"
	"sync"
	"time"
)

const (
	// logQueueSize is how many bytes may wait for standard error.
	logQueueSize = 1 << 20
	// logFlushTimeout is how long the exit waits for them.
	logFlushTimeout = time.Second
)

// A logQueue writes lines in the background, so that a standard error that nobody
// reads stops neither packets nor the exit. It drops the lines that do not fit.
type logQueue struct {
	out io.Writer
	// reportLoss is called once out takes lines again. It may call Write.
	reportLoss func(lines int)

	mu      sync.Mutex
	lines   [][]byte
	size    int // of lines
	lost    int
	drained chan struct{} // closed when the writing goroutine ends; nil if there is none
}

func (q *logQueue) Write(line []byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.size >= logQueueSize {
		q.lost++
		return len(line), nil
	}
	q.lines = append(q.lines, bytes.Clone(line))
	q.size += len(line)
	if q.drained == nil {
		q.drained = make(chan struct{})
		go q.drain()
	}
	return len(line), nil
}

func (q *logQueue) drain() {
	for {
		lines, lost := q.take()
		if len(lines) == 0 {
			return
		}
		if lost > 0 {
			q.reportLoss(lost)
		}
		for _, line := range lines {
			_, _ = q.out.Write(line) // there is nowhere left to report a failure
		}
	}
}

// take empties the queue. If it is empty already, the caller must end.
func (q *logQueue) take() (lines [][]byte, lost int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	lines, lost = q.lines, q.lost
	q.lines = nil
	q.size = 0
	q.lost = 0
	if len(lines) == 0 {
		close(q.drained)
		q.drained = nil
	}
	return lines, lost
}

// flush waits until the lines are written, or for logFlushTimeout.
func (q *logQueue) flush() {
	q.mu.Lock()
	drained := q.drained
	q.mu.Unlock()
	if drained == nil {
		return
	}
	select {
	case <-drained:
	case <-time.After(logFlushTimeout):
	}
}
