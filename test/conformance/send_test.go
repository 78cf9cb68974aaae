package conformance

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/tile"
)

// path describes a frame's tags, tunnel and addresses as gopacket reads them;
// if back is set, as those of its answer should be.
func path(frame []byte, back bool) string {
	var parts []string
	between := func(f gopacket.Flow) {
		if back {
			f = f.Reverse()
		}
		parts = append(parts, f.String())
	}
	for _, layer := range decode(frame).Layers() {
		switch l := layer.(type) {
		case *layers.Ethernet:
			between(l.LinkFlow())
		case *layers.Dot1Q:
			parts = append(parts, fmt.Sprint("vlan ", l.VLANIdentifier))
		case *layers.GRE:
			parts = append(parts, fmt.Sprint("gre ", l.Protocol, l.Key, l.ChecksumPresent))
		case gopacket.NetworkLayer:
			between(l.NetworkFlow())
		case *layers.VXLAN:
			parts = append(parts, fmt.Sprint("vxlan ", l.VNI))
		case *layers.Geneve:
			parts = append(parts, fmt.Sprint("geneve ", l.Protocol, l.VNI))
		case *layers.UDP:
			if l.DstPort == 4789 || l.DstPort == 6081 { // both ways go to the tunnel's port, from any
				parts = append(parts, fmt.Sprint("to ", l.DstPort))
				continue
			}
			between(l.TransportFlow())
			return strings.Join(append(parts, fmt.Sprintf("%x", l.Payload)), " ")
		}
	}
	return strings.Join(parts, " ")
}

func (s *site) awaitSent(t *testing.T, n int) (frames [][]byte) {
	t.Helper()
	testutil.Eventually(t, fmt.Sprint(n, " frames on the wire"), func() bool {
		frames = append(frames, s.wire.sent(t)...)
		return len(frames) >= n
	})
	return frames
}

// judgeChecksums has tshark check every checksum of every frame.
func (s *site) judgeChecksums(t *testing.T, frames [][]byte) {
	t.Helper()
	dir, sh := os.Getenv("VM_SHARE"), func(command string) string { return s.peer.sh(t, command) }
	if dir == "" { // in a guest the peer runs it, many times faster
		testutil.NeedTool(t, "tshark")
		dir, sh = t.TempDir(), func(command string) string { return testutil.Sh(t, command) }
	}
	var file bytes.Buffer
	w := pcapgo.NewWriter(&file)
	testutil.Check(t, w.WriteFileHeader(65535, layers.LinkTypeEthernet))
	for _, frame := range frames {
		testutil.Check(t, w.WritePacket(gopacket.CaptureInfo{CaptureLength: len(frame), Length: len(frame)}, frame))
	}
	name := filepath.Join(dir, "sent.pcap")
	testutil.Check(t, os.WriteFile(name, file.Bytes(), 0o644))
	lines := strings.Split(strings.TrimSuffix(sh("tshark -n -r "+name+" -o ip.check_checksum:TRUE -o udp.check_checksum:TRUE "+
		"-T fields -e udp.checksum.status -e ip.checksum.status -e gre.checksum.status 2>/dev/null"), "\n"), "\n")
	if len(lines) != len(frames) {
		t.Fatalf("tshark read %d of %d frames", len(lines), len(frames))
	}
	for i, line := range lines {
		if decode(frames[i]).Layer(layers.LayerTypeVXLAN) != nil || decode(frames[i]).Layer(layers.LayerTypeGeneve) != nil {
			line = withoutAbsentOuterChecksum(line)
		}
		if !strings.HasPrefix(line, "1") || strings.Trim(line, "1,\t") != "" { // 1 is good
			t.Errorf("checksum statuses %q in %s", line, path(frames[i], false))
		}
	}
}

// withoutAbsentOuterChecksum drops the first status if it says that the checksum is
// zero, which tshark calls 3 over IPv4 and 4 over IPv6.
func withoutAbsentOuterChecksum(statuses string) string {
	return strings.TrimPrefix(strings.TrimPrefix(statuses, "3,"), "4,")
}

func testReply(t *testing.T, s *site) {
	if s.veth != nil { // or the kernel's frames would reach the peer unfinished
		testutil.NeedTool(t, "ethtool")
		testutil.Sh(t, "ethtool -K eth0 tx off")
		defer testutil.Sh(t, "ethtool -K eth0 tx on")
	}
	r := s.start(t, nil)
	for _, rule := range s.ruleOfEachKind() {
		r.add(rule, func(b *tile.Batch) {
			for _, p := range b.Packets() {
				if err := b.Reply(&p, p.Payload()); (err != nil) != (p.Encap() == tile.EncapERSPAN) || err != nil && !errors.Is(err, tile.ErrUnreachable) {
					t.Errorf("replying to %v in %v: %v", p.Src(), p.Encap(), err)
				}
			}
		})
	}
	var frames [][]byte
	var want, got []string
	for _, k := range s.kinds() {
		if frames = append(frames, k.Build()); encapOf[k.Tunnel] != tile.EncapERSPAN {
			want = append(want, path(k.Build(), true))
		}
	}
	var answers [][]byte
	for part := range slices.Chunk(frames, 64) {
		s.wire.inject(t, part...)
		answers = append(answers, s.wire.sent(t)...)
	}
	answers = append(answers, s.awaitSent(t, len(want)-len(answers))...)
	for _, frame := range answers {
		got = append(got, path(frame, false))
	}
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) {
		t.Errorf("%d answers, want %d; unexpected: %q", len(got), len(want), slices.DeleteFunc(got, func(p string) bool { return slices.Contains(want, p) }))
	}
	s.judgeChecksums(t, answers)
	r.awaitStats("every packet", func(s engine.Stats) bool { return s.Delivered == uint64(len(frames)) })
	if stats := r.stop(); stats.Sent != uint64(len(want)) || stats.Sent+sum(stats.SendDrops) != uint64(len(frames)) {
		t.Errorf("%d replies, %d of them possible; sent %d, drops %v", len(frames), len(want), stats.Sent, stats.SendDrops)
	}
}

// reach sends to a socket of the peer's until a datagram arrives that, on a
// bypass back end, the kernel did not send.
func (s *site) reach(t *testing.T, r *rig, f *engine.Flow, dst netip.AddrPort) {
	t.Helper()
	s.peer.receive(t, dst)
	direct := map[string]bool{}
	testutil.Eventually(t, "a direct datagram to "+dst.String(), func() bool {
		before := r.Stats()
		payload := fmt.Sprint("probe ", before.Sent+sum(before.SendDrops))
		_, err := f.Send(engine.Message{Addr: dst, Payload: []byte(payload)})
		testutil.Check(t, err)
		r.awaitStats("the send", func(s engine.Stats) bool { return s.Sent+sum(s.SendDrops) > before.Sent+sum(before.SendDrops) })
		direct[payload] = !s.sendsDirectly(r) || r.Stats().SentByKernel == before.SentByKernel
		return slices.ContainsFunc(s.peer.receive(t, dst), func(d Datagram) bool { return direct[string(d.Payload)] })
	})
}

// sendsDirectly is false if some tile has no send ring.
func (s *site) sendsDirectly(r *rig) bool {
	return s.bypasses() && r.Info().Features["mode"] != "generic"
}

func testSend(t *testing.T, s *site) {
	r := s.start(t, nil)
	f := r.add("udp:9000", func(b *tile.Batch) {
		for _, p := range b.Packets() {
			if err := errors.Join(b.Reply(&p, p.Payload()), b.Send(at(p.Src().Addr(), 2001), p.Payload())); err != nil {
				t.Error(err)
			}
		}
	})
	for _, ends := range [][2]netip.Addr{{peer4, host4}, {peer6, host6}} {
		asker, bystander, us := at(ends[0], 2000), at(ends[0], 2001), at(ends[1], 9000)
		s.reach(t, r, f, bystander)
		expect := func(local netip.AddrPort, want [][]byte) {
			t.Helper()
			var got [][]byte
			for len(got) < len(want) {
				for _, d := range s.peer.await(t, local, 1) {
					if !bytes.HasPrefix(d.Payload, []byte("probe")) && d.Remote == us {
						got = append(got, d.Payload)
					}
				}
			}
			if !slices.EqualFunc(got, want, bytes.Equal) {
				t.Fatalf("%v got %d datagrams that differ from the %d sent", local, len(got), len(want))
			}
		}
		for _, size := range []int{0, 1, 1452, 1472, 1473, 30000} {
			payload := bytes.Repeat([]byte{byte(size)}, size)
			s.peer.send(t, Datagram{asker, us, payload})
			expect(asker, [][]byte{payload})
			expect(bystander, [][]byte{payload})
		}
		var many []engine.Message
		var payloads [][]byte
		for i := range 1000 { // more than the send ring holds
			payloads = append(payloads, fmt.Appendf(nil, "%0*d", i%300+1, i))
			many = append(many, engine.Message{Addr: bystander, Payload: payloads[i]})
		}
		_, err := f.Send(many...)
		testutil.Check(t, err)
		expect(bystander, payloads)
	}
	for _, local := range []netip.AddrPort{addrPort("127.0.0.1:2002"), at(host4, 2002)} {
		c := listen(t, local)
		_, err := f.Send(engine.Message{Addr: local, Payload: []byte("local")})
		testutil.Check(t, err)
		expectRead(t, c, []byte("local"))
	}
	for want, m := range map[error]engine.Message{
		tile.ErrTooLarge: {Addr: at(peer4, 1), Payload: make([]byte, 65508)}, tile.ErrUnreachable: {Addr: at(peer4, 0)},
	} {
		if n, err := f.Send(m); n != 0 || !errors.Is(err, want) {
			t.Errorf("sending %d bytes to %v: %d, %v", len(m.Payload), m.Addr, n, err)
		}
	}
	if drops := r.stop().SendDrops; sum(drops) != 2 || drops["too_large"] != 1 {
		t.Errorf("send drops: %v", drops)
	}
}

func testRerouting(t *testing.T, s *site) {
	const timers = "ip ntable change name arp_cache dev eth0 base_reachable %d delay_probe %d retrans %d"
	testutil.Sh(t, fmt.Sprintf(timers, 500, 200, 200))
	defer testutil.Sh(t, fmt.Sprintf(timers, 30000, 5000, 1000))
	s.peer.sh(t, "ip address add 198.19.0.1/32 dev lo")
	defer s.peer.sh(t, "ip address delete 198.19.0.1/32 dev lo")
	r := s.start(t, nil)
	f, near, far := r.record("udp:9000"), at(peer4, 2003), addrPort("198.19.0.1:2003")
	s.reach(t, r, f, near)

	testutil.Sh(t, "ip neighbour flush dev eth0")
	s.reach(t, r, f, near)

	for _, mac := range []string{"02:00:00:00:00:11", testutil.PeerMAC} {
		s.peer.sh(t, "ip link set wire address "+mac)
		s.reach(t, r, f, near)
	}

	testutil.Sh(t, "ip neighbour add 198.18.0.99 lladdr 02:00:00:00:00:99 dev eth0 && ip route add 198.19.0.0/24 via 198.18.0.99")
	defer testutil.Sh(t, "ip route delete 198.19.0.0/24 && ip neighbour delete 198.18.0.99 dev eth0")
	r.awaitStats("the wrong route to be in use", func(before engine.Stats) bool {
		_, err := f.Send(engine.Message{Addr: far, Payload: []byte("lost")})
		testutil.Check(t, err)
		return slices.ContainsFunc(s.wire.sent(t), func(frame []byte) bool { return frame[5] == 0x99 }) && before.Sent > 0
	})
	testutil.Sh(t, "ip route replace 198.19.0.0/24 via "+testutil.PeerIP4)
	s.reach(t, r, f, far)
}
