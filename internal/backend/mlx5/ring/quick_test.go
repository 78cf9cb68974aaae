package ring

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/simd"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

const testRoom = 602

// A judge compares a fast receive path with the slow one.
type judge struct {
	fast   func(*backend.Burst, *classify.Table, []cqe, []uintptr) int
	tables []*classify.Table
	buffer []byte
	first  []byte // a packet of a flow of its own, to go before the one on trial
}

// newJudges returns one each for quick, for a lone packet and plainRun, and for the vector path,
// if the processor has it.
func newJudges(t testing.TB) []*judge {
	var lone loneFlow
	judges := []*judge{newJudge(t, func(b *backend.Burst, rules *classify.Table, cqes []cqe, frames []uintptr) int {
		return quick(b, rules, cqes, frames, testRoom)
	}), newJudge(t, func(b *backend.Burst, rules *classify.Table, cqes []cqe, frames []uintptr) int {
		n := 0
		b.Rules = new(atomic.Pointer[classify.Table])
		b.Rules.Store(rules)
		if b.N == 0 && lone.take(b, &cqes[0], frames[0], testRoom) {
			if n = 1; len(cqes) == 1 {
				return 1
			}
		}
		n += plainRun(b, rules, cqes[n:], frames[n:], testRoom)
		if n == 1 && len(cqes) > 1 { // the second is to another port
			n += plainRun(b, rules, cqes[1:], frames[1:], testRoom)
		}
		return n
	})}
	if simd.AVX2 {
		judges = append(judges, newJudge(t, newShapes(testRoom).take))
	}
	return judges
}

// overlayRules go with each of a judge's tables.
var overlayRules = [8][]string{
	{"vxlan/udp:9000", "geneve/udp:9000", "vxlan/udp:9000,port=4788"},
	{"vxlan/udp:198.18.0.2:9000", "geneve/udp:9000,src=198.18.0.1"},
	{"vxlan", "geneve"},
	{"vxlan/udp:9000,key=7", "geneve/udp:9000,key=7", "geneve/udp:9001"},
	{"vxlan/udp:9000,src=198.18.0.1", "vxlan,port=6081", "geneve/udp:*"},
	{"vxlan,src=198.18.0.1", "vxlan/udp:9001", "geneve,key=7"},
	{"vxlan/udp:8999-9001", "geneve,port=4789"},
	{"udp:4789"},
}

func newJudge(t testing.TB, fast func(*backend.Burst, *classify.Table, []cqe, []uintptr) int) *judge {
	j := &judge{fast: fast, buffer: testutil.Mapped(t, 4096), first: testutil.Mapped(t, 4096)}
	copy(j.first, testframe.Spec{Dst: netip.MustParseAddrPort("198.18.0.2:7")}.Build())
	for _, texts := range [][]string{
		{"udp:7", "udp:9000", "gre/udp:9000"},
		{"udp:7", "udp:198.18.0.3:9000", "udp:198.18.0.2:9000", "gre/udp:198.18.0.2:*"},
		{"udp:*", "gre", "erspan"},
		{"udp:7", "udp:9000,src=198.18.0.0/31", "gre/udp:9000,key=7", "gre/udp:0.0.0.0:9001"},
		{"udp:7,src=198.18.0.1", "udp:[fd00::2]:9000,src=fd00::1", "udp:198.18.0.2:9000,src=198.18.0.1", "gre/udp:198.18.0.2:9000,src=198.18.0.1"},
		{"udp:7", "udp:9000,vlan=5", "udp:9000", "gre/udp:9000,key=7", "gre,src=198.18.0.0/15", "gre"},
		{"udp:*", "udp:*,src=198.18.0.1", "udp:[fd00::2]:*,vlan=5", "udp:9001,src=fd00::/64", "gre/udp:*,key=7", "gre/udp:9001"},
		{"udp:0.0.0.0:7", "udp:[::]:9000", "udp:0.0.0.0:9000", "udp:9000,src=198.18.0.0/24", "gre,key=7"},
	} {
		var entries []classify.Entry
		for i, text := range append(texts, overlayRules[len(j.tables)]...) {
			rule, err := flow.Parse(text)
			if err != nil {
				t.Fatal(err)
			}
			entries = append(entries, classify.Entry{Rule: rule, Flow: uint16(i)})
		}
		j.tables = append(j.tables, classify.New(entries))
	}
	return j
}

func completion(size int, tunnelled bool) (e cqe) {
	e = cqe{valid: sumsOK, byteCnt: be32(uint32(size)), timestamp: 0x0102030405060708, opOwn: cqeReceived << 4}
	if tunnelled {
		e.tunnel = cqeTunnelled
	}
	return e
}

// agree reports whether quick took the packet. The buffer holds the frame even
// past the completion's length, as it would hold an older packet.
func (j *judge) agree(t testing.TB, e cqe, frame []byte, setting uint8) bool {
	clear(j.buffer[copy(j.buffer[:testRoom], frame):])
	rules := j.tables[int(setting&3|setting>>2&4)]
	q := RX{RXConfig: RXConfig{Room: testRoom, Trust: packet.Trust(setting>>2) & (packet.TrustAll | packet.TrustUnfinished), Failed: func(error) {}}}
	cqes, frames := []cqe{completion(60, false), e}, []uintptr{mem.Addr(j.first), mem.Addr(j.buffer)}
	var drops drop.Counts
	fast, slow := backend.Burst{Drops: &drops}, backend.Burst{Drops: &drops}
	n := 0
	switch setting >> 6 {
	case 0:
		cqes, frames = cqes[1:], frames[1:]
	case 1:
		q.slow(&fast, rules, &cqes[0], frames[0])
		n = 1
	}
	n += j.fast(&fast, rules, cqes[n:], frames[n:])
	for i := range n {
		q.slow(&slow, rules, &cqes[i], frames[i])
	}
	if fast.N != slow.N || fast.Bytes != slow.Bytes || (fast.Mixed == 0) != (slow.Mixed == 0) || !slices.Equal(fast.Descs[:n], slow.Descs[:n]) {
		t.Fatalf("quick gave %+v (mixed %d), slow %+v (mixed %d) and drops %v, for %+v and %x",
			fast.Descs[:fast.N], fast.Mixed, slow.Descs[:slow.N], slow.Mixed, drops.Named(), e, frame)
	}
	if n < len(cqes) {
		q.slow(&slow, rules, &e, mem.Addr(j.buffer)) // which must not panic
	}
	return n == len(cqes)
}

var commonKinds = []testframe.Spec{
	{}, {Payload: make([]byte, 100)}, {Tunnel: testframe.GRE}, {Tunnel: testframe.GRE, Key: 7, Payload: make([]byte, 33)},
}

var host6 = netip.MustParseAddrPort("[fd00::2]:9000")

var vectorKinds = []testframe.Spec{
	{VLANs: []uint16{5}}, {Dst: host6, Payload: []byte{1}}, {Dst: host6, VLANs: []uint16{5}},
	{Tunnel: testframe.VXLAN, Key: 7, Payload: make([]byte, 18)}, {Tunnel: testframe.Geneve, Key: 7, Payload: make([]byte, 25)}, {Tunnel: testframe.GeneveIP, Key: 7},
}

func FuzzQuickAgreesWithSlow(f *testing.F) {
	judges := newJudges(f)
	for i, s := range append(slices.Concat(commonKinds, vectorKinds), testframe.Spec{Options: true}, testframe.Spec{Tunnel: testframe.GRE, Checksum: true}) {
		frame := s.Build()
		e := completion(len(frame), s.Tunnel != testframe.None)
		f.Add(slices.Clone(mem.BytesOf(&e)), frame, uint8(i<<6), true)
	}
	f.Fuzz(func(t *testing.T, entry, frame []byte, setting uint8, mend bool) {
		var e cqe
		copy(mem.BytesOf(&e), entry)
		if mend {
			frame = withHeaderSum(frame)
		}
		for _, j := range judges {
			j.agree(t, e, frame, setting)
		}
	})
}

// withHeaderSum gets a changed frame past the outer checksum.
func withHeaderSum(frame []byte) []byte {
	if frame = slices.Clone(frame); len(frame) >= 34 {
		clear(frame[24:26])
		le.PutUint16(frame[24:], be16(^packet.Fold(packet.Sum(frame[14:34], 0))))
	}
	return frame
}

func TestQuickAgreesWithSlow(t *testing.T) {
	judges := newJudges(t)
	judges[0].tryVariants(t, commonKinds)
	judges[1].tryVariants(t, commonKinds[:2])
	for _, j := range judges[2:] {
		j.tryVariants(t, slices.Concat(commonKinds, vectorKinds))
	}
}

func (j *judge) tryVariants(t *testing.T, kinds []testframe.Spec) {
	random := rand.New(rand.NewPCG(5, 6))
	for _, s := range kinds {
		whole := s.Build()
		good, taken := completion(len(whole), s.Tunnel != testframe.None), 0
		if !j.agree(t, good, whole, 0) {
			t.Errorf("%+v takes the slow path", s)
		}
		for range 30_000 {
			e, frame := good, slices.Clone(whole)
			for range random.IntN(3) {
				frame[12+random.IntN(min(len(frame), 92)-12)] ^= 1 << random.IntN(8)
			}
			if random.IntN(2) == 0 {
				mem.BytesOf(&e)[random.IntN(CQESize)] ^= 1 << random.IntN(8)
			}
			if random.IntN(4) > 0 && s.VLANs == nil && !s.Dst.IsValid() {
				frame = withHeaderSum(frame)
			}
			if j.agree(t, e, frame, uint8(random.Uint32())) {
				taken++
			}
		}
		if taken < 1000 {
			t.Errorf("%+v: quick took only %d variants", s, taken)
		}
	}
}

// The fast paths carry a port, a flow and sums from one packet to the next.
func TestLongRunsAgreeWithSlow(t *testing.T) {
	const stride = 256
	random, buffer, kinds := rand.New(rand.NewPCG(13, 14)), testutil.Mapped(t, backend.BurstSize*stride), slices.Concat(commonKinds, vectorKinds)
	for _, j := range newJudges(t) {
		longest := 0
		for range 1000 {
			var cqes []cqe
			var frames []uintptr
			s, changes := kinds[random.IntN(len(kinds))], 1+random.IntN(40)
			for i := range 1 + random.IntN(backend.BurstSize) {
				if random.IntN(changes) == 0 {
					s.Dst = netip.AddrPortFrom(cmp.Or(s.Dst.Addr(), netip.MustParseAddr("198.18.0.2")), []uint16{7, 9000, 9000, 9001}[random.IntN(4)])
				}
				s.Payload = make([]byte, 1+random.IntN(100))
				cqes = append(cqes, completion(copy(buffer[i*stride:], s.Build()), s.Tunnel != testframe.None))
				frames = append(frames, mem.Addr(buffer[i*stride:]))
			}
			rules, q := j.tables[random.IntN(len(j.tables))], RX{RXConfig: RXConfig{Room: testRoom}}
			fast, slow := backend.Burst{}, backend.Burst{Drops: new(drop.Counts)}
			n := j.fast(&fast, rules, cqes, frames)
			for i := range n {
				q.slow(&slow, rules, &cqes[i], frames[i])
			}
			if longest = max(longest, n); fast.N != slow.N || fast.Bytes != slow.Bytes || (fast.Mixed == 0) != (slow.Mixed == 0) || fast.Descs != slow.Descs {
				t.Fatalf("quick gave %+v, slow %+v", fast, slow)
			}
		}
		if longest < backend.BurstSize*3/4 {
			t.Errorf("the longest run taken was %d", longest)
		}
	}
}

// Each form of rule must stay on the vector path, and notice any bit in which a
// packet differs from those before it.
func TestVectorsTellAlikeFromUnlike(t *testing.T) {
	const stride, run = 256, 4
	buffer := testutil.Mapped(t, run*stride)
	for _, j := range newJudges(t)[2:] {
		for _, s := range slices.Concat(commonKinds, vectorKinds) {
			whole := s.Build()
			cqes := slices.Repeat([]cqe{completion(len(whole), s.Tunnel != testframe.None)}, run)
			var frames []uintptr
			for i := range run {
				frames = append(frames, mem.Addr(buffer[i*stride:]))
				copy(buffer[i*stride:], whole)
			}
			for _, rules := range j.tables {
				var d packet.Desc
				if rules.Frame(buffer[:len(whole)], 0, &d) == drop.None && d.Encap == packet.Plain && s.Tunnel != testframe.None {
					continue // no rule opens this tunnel, and the card's word is about what is inside
				}
				for bit := range 8 * len(whole) {
					odd := slices.Clone(whole)
					odd[bit/8] ^= 1 << (bit % 8)
					if s.Tunnel != testframe.None {
						odd = withHeaderSum(odd)
					}
					copy(buffer[(run-2)*stride:], odd)
					q := RX{RXConfig: RXConfig{Room: testRoom}}
					fast, slow := backend.Burst{}, backend.Burst{Drops: new(drop.Counts)}
					n := j.fast(&fast, rules, cqes, frames)
					for i := range max(n, 1) {
						q.slow(&slow, rules, &cqes[i], frames[i])
					}
					if fast.N != slow.N || fast.Bytes != slow.Bytes || (fast.Mixed == 0) != (slow.Mixed == 0) || fast.Descs != slow.Descs {
						t.Fatalf("%+v with bit %d changed: vectors gave %+v, slow %+v", s, bit, fast.Descs[:fast.N], slow.Descs[:slow.N])
					}
				}
			}
		}
	}
}
