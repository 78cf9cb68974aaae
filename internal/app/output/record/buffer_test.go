package record

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestRunsInSequenceAreAsOneRun(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		var whole Buffer
		var runs sequence
		for range 1 + random.IntN(4) {
			run := new(Buffer)
			for range random.IntN(4) {
				record := bytes.Repeat([]byte{byte(whole.Len())}, 1+random.IntN(5))
				for _, b := range []*Buffer{run, &whole} {
					b.Data = append(b.Data, record...)
					b.EndRecord()
				}
			}
			runs = append(runs, run)
		}
		first, limit := random.IntN(whole.Len()+1), random.IntN(30)-2
		want := first
		for want < whole.Len() && len(whole.Bytes(first, want+1)) <= limit {
			want++
		}
		end, size := runs.fit(first, int64(limit))
		got := bytes.Join(runs.appendPieces(nil, first, end), nil)
		if end != want || size != int64(len(got)) || !bytes.Equal(got, whole.Bytes(first, want)) {
			t.Fatalf("of %v, records %d to %d fit in %d bytes, as %v; want those to %d", whole, first, end, limit, got, want)
		}
	}
}
