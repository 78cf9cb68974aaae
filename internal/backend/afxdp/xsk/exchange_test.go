package xsk

import (
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestExchange(t *testing.T) {
	pool := mem.NewPool(testutil.Must(mem.Map(mem.System{}, 2*handSize*smallChunk)), smallChunk, handSize, 0)
	defer pool.Close()
	q := &RX{fill: handRing[uint64](), base: pool.Frame(0), chunk: smallChunk, pool: pool}
	q.stock(handSize)
	q.taken = 3
	r := &sendring.Ring{Base: pool.Frame(handSize), Stride: smallChunk, Room: smallChunk, Frames: make([]sendring.Outgoing, handSize)}
	r.Attach(nil)
	var received []uintptr
	for i, chunk := range []int{2, 0, 2} { // the last has been given away by then, so it is copied
		received = append(received, pool.Frame(chunk)+headroom)
		copy(mem.Slice[byte](received[i]+4, 2), []byte{7, byte(chunk)})
		r.Describe(i, sendring.Outgoing{Len: 2, Offset: 4})
	}
	q.Exchange(r, received)
	for i, want := range [][]byte{{7, 2}, {7, 0}, {7, 2}} {
		if got := r.Frame(uint32(i)); !slices.Equal(got, want) || (mem.Addr(got) == received[i]+4) != (i < 2) {
			t.Errorf("frame %d is %v, at %#x", i, got, mem.Addr(got)-q.base)
		}
	}
	chunks := slices.Clone(q.fill.entries)
	for _, buffer := range r.Buffers {
		chunks = append(chunks, uint64(buffer-q.base))
	}
	slices.Sort(chunks)
	if r.Posted != 3 || len(slices.Compact(chunks)) != 2*handSize {
		t.Errorf("%d posted; the fill ring has %x, and the send ring %x", r.Posted, q.fill.entries, r.Buffers)
	}
}

func TestARefusedFrameIsChargedToItsOwnAccount(t *testing.T) {
	r := &sendring.Ring{Stride: smallChunk, Frames: make([]sendring.Outgoing, handSize), Posted: nearWrap, Flushed: nearWrap, Done: nearWrap}
	q := &tx{descs: handRing[unix.XDPDesc](), completed: handRing[uint64](), ring: r, zeroCopy: true}
	r.Attach(q)
	var accounts [3]sendring.Account
	for i := range accounts {
		r.Charge(&accounts[i])
		r.Post(60, sendring.NoOffload)
	}
	q.Flush()
	*q.completed.producer += 2
	q.markRefused()
	*q.completed.producer++
	q.Reap()
	if accounts != [3]sendring.Account{{Sent: 1}, {Failed: 1}, {Sent: 1}} || r.Sent != 2 || r.Failed != 1 {
		t.Errorf("%+v; %d sent and %d failed", accounts, r.Sent, r.Failed)
	}
}
