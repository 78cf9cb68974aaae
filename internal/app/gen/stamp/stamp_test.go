package stamp

import (
	"bytes"
	"math/rand/v2"
	"sync"
	"testing"
	"time"
)

func payload(stream uint32, sequence uint64) []byte {
	var b [Size]byte
	Stamp{Stream: stream, Sequence: sequence}.Words().Put(&b)
	return b[:]
}

func TestLayout(t *testing.T) {
	var b [Size]byte
	Stamp{0x01020304, 0xffff_05060708090a, 0x7fff_0b0c0d0e0f10}.Words().Put(&b)
	if want := "mr\x01\x02\x03\x04\x05\x06\x07\x08\x09\x0a\x0b\x0c\x0d\x0e\x0f\x10"; string(b[:]) != want {
		t.Errorf("wrote %x, want %x", b, want)
	}
}

func TestAgeAcrossTheWrap(t *testing.T) {
	var b [Size]byte
	const made = 7<<48 - 10
	Stamp{Time: made}.Words().Put(&b)
	if s, _ := Parse(b[:]); s.Age(made+1000) != time.Microsecond {
		t.Errorf("the age is %v, want 1µs", s.Age(made+1000))
	}
}

func FuzzParse(f *testing.F) {
	f.Add(payload(7, 1<<40))
	f.Add([]byte("mr"))
	f.Fuzz(func(t *testing.T, data []byte) {
		s, ok := Parse(data)
		if ok != (len(data) >= Size && bytes.HasPrefix(data, []byte("mr"))) {
			t.Fatalf("ok is %v", ok)
		}
		var again [Size]byte
		if s.Words().Put(&again); ok && !bytes.HasPrefix(data, again[:]) {
			t.Fatalf("%x came back as %x", data, again)
		}
	})
}

// The model remembers every number, so it needs no window to tell a duplicate.
func TestTrackerAgreesWithAModel(t *testing.T) {
	for seed := range uint64(50) {
		random, recorder := rand.New(rand.NewPCG(seed, 0)), Recorder{Tracker: new(Tracker)}
		want, seen, next := Counts{Streams: 1}, map[uint64]bool{}, uint64(0)
		for range 5000 {
			reach := []uint64{1, 1, 3, 70, Window - 1, Window + 2, 3 * Window}[random.IntN(3+int(seed%5))]
			n := next + random.Uint64N(reach)
			if back := 1 + random.Uint64N(reach); random.IntN(2) == 0 && back <= next {
				n = next - back
			}
			fresh := false
			switch {
			case n+Window < next:
				want.Late++
			case seen[n]:
				want.Duplicates++
			case n < next:
				want.Reordered++
				fallthrough
			default:
				seen[n], next, fresh = true, max(next, n+1), true
			}
			if _, got := recorder.Record(payload(1, n)); got != fresh {
				t.Fatalf("seed %d: %d is fresh: %v, want %v", seed, n, got, fresh)
			}
		}
		recorder.Done()
		want.Unique, want.Lost = uint64(len(seen)), next-uint64(len(seen))
		if got := recorder.Tracker.Counts(); got != want {
			t.Fatalf("seed %d: got %+v, want %+v", seed, got, want)
		}
	}
}

func TestStreamsSpreadOverGoroutines(t *testing.T) {
	var l Tracker
	var all sync.WaitGroup
	for part := range uint64(4) {
		all.Go(func() {
			for n, recorder := part, (Recorder{Tracker: &l}); n < Window; n += 4 {
				recorder.Record(payload(uint32(part%2), n))
				recorder.Record(payload(uint32(1-part%2), n))
				recorder.Done()
			}
		})
	}
	all.Wait()
	if c := l.Counts(); c.Unique != 2*Window || c.Lost+c.Duplicates+c.Late != 0 {
		t.Errorf("got %+v", c)
	}
}

func TestLimits(t *testing.T) {
	recorder := Recorder{Tracker: new(Tracker)}
	for id := range uint32(MaxStreams + 3) {
		recorder.Record(payload(id, 0))
	}
	recorder.Record(payload(0, 1<<48-1))
	recorder.Record(payload(0, 1)[:Size-1])
	recorder.Done()
	want := Counts{Streams: MaxStreams, Unique: MaxStreams + 1, Lost: 1<<48 - 2, Untracked: 3, Unstamped: 1}
	if got := recorder.Tracker.Counts(); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	known, strange := payload(1000, 1), payload(MaxStreams+9, 0)
	if n := testing.AllocsPerRun(100, func() { recorder.Record(known); recorder.Record(strange); recorder.Done() }); n != 0 {
		t.Errorf("%v allocations a batch", n)
	}
}
