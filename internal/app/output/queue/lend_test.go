package queue

import "testing"

func borrowAll(l *lender[byte]) (chunks []*Chunk[byte]) {
	for c := l.lend(); c != nil; c = l.lend() {
		chunks = append(chunks, c)
	}
	return chunks
}

func TestQueuesShareABudgetAndGiveMemoryBack(t *testing.T) {
	const limit, assured = 20, assuredSize / maxChunkSize
	shared := &budget{limit: limit * maxChunkSize}
	first, second := newLender[byte](100, maxChunkSize), newLender[byte](100, maxChunkSize)
	first.budget = shared
	second.budget = shared
	stalled := borrowAll(first)
	if other := borrowAll(second); len(stalled) != limit || len(other) != assured {
		t.Fatalf("they borrowed %d and %d chunks", len(stalled), len(other))
	}
	for _, c := range stalled {
		first.takeBack(c)
	}
	if !first.trim() || first.held.Load() != limit {
		t.Fatalf("just after its peak it holds %d", first.held.Load())
	}
	first.takeBack(first.lend())
	if !first.trim() || first.held.Load() != 1 {
		t.Fatalf("needing one chunk, it holds %d", first.held.Load())
	}
	if first.trim() || stalled[0].Data != nil {
		t.Fatalf("needing none, it holds %d", first.held.Load())
	}
	second.close()
	again := borrowAll(first)
	if len(again) != limit || !again[0].hasRoom(65535) {
		t.Fatalf("with the budget to itself, it borrowed %d", len(again))
	}
	first.close()
	if used := shared.used.Load(); used != 0 {
		t.Errorf("%d bytes were never returned", used)
	}
}
