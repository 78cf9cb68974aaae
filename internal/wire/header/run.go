package header

import (
	"math/bits"
	"net/netip"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// This file has the short way to answer or forward many IPv4 packets in bare
// frames, for a device that writes the checksums. It must agree with Reply and
// Template.Forward, which take the packets that it leaves.

// MaxRun is the most packets in a Run, and the bits in a selection.
const MaxRun = 64

// A Run is some of a batch's packets on their way to a ring.
type Run struct {
	Descs []packet.Desc
	// Left has bit i set until Descs[i] has been dealt with.
	Left uint64
	// Received has the frames of the packets that the last call rewrote and spent.
	Received [MaxRun]uintptr
}

// A rewrite says how received headers become new ones. Its vectors stand for a
// bare frame's first 16 bytes and its last 16, which begin with the addresses.
type rewrite struct {
	// A packet is taken if each 16-bit lane, under mask, is from low to low+span.
	mask, low, span [16]uint16
	// Each new byte is constant's, or that of the same half that shuffle names, under keep.
	shuffle, keep, constant [32]byte
	middle                  [16]byte // from the IP length on

	keptAddresses uint64 // a mask of those that the pseudo-header takes from the packet
	sum           uint64 // the rest of it but the length, as little-endian words
	idStep        uint32 // 1 if packets are numbered
	maxOffset     uint32 // of the new headers in a received frame
}

// Places in a rewrite's vectors.
const (
	tosByte                  = bareIPAt + 1
	srcByte, dstByte         = 16, 20
	srcPortByte, dstPortByte = 24, 26
	lengthByte               = 28
)

// set makes every packet get the headers of a bare template.
func (w *rewrite) set(t *Template) {
	*w = rewrite{middle: [16]byte(t.head[16:]), sum: packet.SumOf(t.layout.pseudoSum)}
	copy(w.constant[:16], t.head[:])
	copy(w.constant[16:], t.head[bareSize-16:])
	w.take(lengthByte, lengthByte, 2)
	w.needUnicast(srcByte)
}

// take has n new bytes come from the received packet.
func (w *rewrite) take(to, from, n int) {
	for i := range n {
		w.shuffle[to+i] = byte((from + i) % 16)
		w.keep[to+i] = 0xff
		w.constant[to+i] = 0
	}
}

func (w *rewrite) swap(a, b, n int) {
	w.take(a, b, n)
	w.take(b, a, n)
}

func (w *rewrite) need(at int, mask, low, high uint16) {
	w.mask[at/2], w.low[at/2], w.span[at/2] = mask, low, high-low
}

func (w *rewrite) needUnicast(addressAt int) { w.need(addressAt, 0xff, 1, 223) }

var reply = func() (w rewrite) {
	var t Template
	unset := netip.AddrPortFrom(netip.IPv4Unspecified(), 0)
	t.Set(&Spec{Src: unset, Dst: unset})
	w.set(&t)
	w.swap(0, 6, 6)
	w.swap(srcByte, dstByte, 4)
	w.swap(srcPortByte, dstPortByte, 2)
	w.keptAddresses = 1<<64 - 1
	w.need(0, groupBit, 0, 0) // a subnet's broadcast comes to the broadcast MAC
	w.need(6, groupBit, 0, 0)
	w.needUnicast(dstByte)
	w.need(srcPortByte, 0xffff, 1, 0xffff)
	return w
}()

// A Forwarder is a template, with what forwarding by it needs.
type Forwarder struct {
	Template
	Keep       Keep
	MaxPayload int
	NextID     uint16 // of IPv4 packets that may be fragmented

	rewrite rewrite // if the template is bare
}

// Set builds the headers. Keep must have been set.
func (f *Forwarder) Set(spec *Spec) {
	f.Template.Set(spec)
	w := &f.rewrite
	w.set(&f.Template)
	w.maxOffset = maxHead - bareSize
	if f.Keep&KeepSource != 0 {
		w.take(srcByte, srcByte, 4)
		w.take(srcPortByte, srcPortByte, 2)
		w.keptAddresses = 1<<32 - 1
		w.sum = packet.Sum(w.constant[dstByte:][:4], packet.SumOf(packet.ProtoUDP))
	}
	if f.Keep&KeepDSCP != 0 {
		w.take(tosByte, tosByte, 1)
		w.keep[tosByte] = dscpMask
	}
	if f.Keep&MayFragment != 0 {
		w.idStep = 1
		clear(w.middle[4:6])
	}
}

// A rewriteJob is one call of rewriteFrames.
type rewriteJob struct {
	run        *Run
	described  *sendring.Outgoing // for each frame
	buffers    *uintptr           // for each frame, or nil to write over the received headers
	frames     int                // at most
	maxPayload int
	firstID    uint32
}

// start returns a job for the ring's next free slots, or false if there can be none.
func (j *rewriteJob) start(run *Run, r *sendring.Ring) bool {
	slot := int(r.Slot(r.Posted))
	j.run = run
	j.described = &r.Frames[slot]
	j.frames = min(len(r.Frames)-slot, r.Free())
	return canRewrite && r.Offloads != sendring.NoOffload && j.frames > 0
}

// ReplyInPlace answers the next packets, for as long as they are bare and ordinary.
// It describes and spends them, and returns how many.
func (run *Run) ReplyInPlace(r *sendring.Ring, own *Own) int {
	var job rewriteJob
	if !job.start(run, r) {
		return 0
	}
	job.maxPayload = min(min(own.MTU, maxPacket)+bareIPAt, r.Room) - bareSize
	return rewriteFrames(&reply, &job)
}

// Forward forwards the next packets, for as long as they are IPv4 and fit, and returns
// how many. In place it describes and spends them. Otherwise it posts them.
func (run *Run) Forward(r *sendring.Ring, f *Forwarder, inPlace bool) int {
	var job rewriteJob
	if f.layout.size != bareSize || !job.start(run, r) {
		return 0
	}
	job.maxPayload = f.MaxPayload
	job.firstID = uint32(f.NextID) * f.rewrite.idStep
	buffers, selected := r.Buffers[r.Slot(r.Posted):], run.Left
	if !inPlace {
		job.buffers = &buffers[0]
	}
	n := rewriteFrames(&f.rewrite, &job)
	f.NextID += uint16(n)
	if inPlace {
		return n
	}
	for _, frame := range buffers[:n] {
		payload := run.Descs[bits.TrailingZeros64(selected)].Payload()
		copy(mem.Slice[byte](frame+bareSize, len(payload)), payload)
		selected &= selected - 1
	}
	r.Posted += uint32(n)
	return n
}
