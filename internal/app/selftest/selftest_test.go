package selftest

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

const neverExpires = time.Minute

// onPurpose matches the mistakes that the self-test makes to see what a card does.
var onPurpose = regexp.MustCompile("key|sum of its pseudo-header|learns only by QUERY_QP")

// newCard fails the test on a leak, or on any other fault.
func newCard(t *testing.T, cfg softnic.Config) *softnic.Card {
	card := softnic.New(cfg)
	t.Cleanup(func() {
		for _, fault := range card.TakeFaults() {
			if !onPurpose.MatchString(fault) {
				t.Error(fault)
			}
		}
		if err := card.Close(); err != nil {
			t.Error(err)
		}
	})
	return card
}

func run(t *testing.T, card sys.Kernel, timeout time.Duration) *Report {
	t.Helper()
	report, err := Run(t.Context(), Config{Interface: testutil.Must(card.Links())[0].Name, Simulation: card, Version: "test", Timeout: timeout})
	if err != nil {
		t.Fatal(err)
	}
	return report
}

// expect requires that the checks with a status are just those that a pattern matches.
func expect(t *testing.T, r *Report, status Status, pattern string) {
	t.Helper()
	matches := regexp.MustCompile("^(" + pattern + ")$").MatchString
	for _, result := range r.Results {
		if result.Name != "path_vector" || status != Untried { // that depends on the processor
			if (result.Status == status) != matches(result.Name) {
				t.Errorf("%+v, but just %q should be %s", result, pattern, status)
			}
		}
	}
	if (r.Err() != nil) != (len(r.with(Fail)) > 0) {
		t.Errorf("the error is %v", r.Err())
	}
}

func TestSoundCards(t *testing.T) {
	const devx = "devx_on_verbs_queue|overrun_devx|flow_counter"
	for name, c := range map[string]struct {
		card    softnic.Config
		untried string
	}{
		"full":        {softnic.Config{DEVX: true}, ""},
		"no GRE":      {softnic.Config{NoGRE: true}, devx + "|.*_inner|gre_.*|checksum_(outer_ip|gre)"},
		"no matchers": {softnic.Config{NoMatchers: true, Part: 0x101e}, devx + "|port_counters"},
		"old": {
			softnic.Config{InlineL2: true, NoClock: true, NoCompression: true, NoStriding: true, NoNetlink: true},
			devx + "|timestamps|path_(multi_packet|inline|compression|striding)",
		},
	} {
		t.Run(name, func(t *testing.T) {
			c.card.Transmit = func([]byte) { t.Error("a frame left on the wire") }
			c.card.ToKernel = func([]byte) { t.Error("a frame reached the kernel") }
			report := run(t, newCard(t, c.card).Kernel(), neverExpires)
			expect(t, report, Fail, "")
			expect(t, report, Untried, c.untried)
			encoded, _ := json.Marshal(report)
			if text := report.String(); !strings.Contains(text, "SIMULATED") || regexp.MustCompile(`198\.1|fd..:|02:00`).MatchString(text+string(encoded)) {
				t.Errorf("the report hides the simulation, or shows an address:\n%s", text)
			}
		})
	}
}

func TestStopsWithoutLoopback(t *testing.T) {
	card := newCard(t, softnic.Config{NoLoopback: true})
	report := run(t, card.Kernel(), 200*time.Millisecond)
	if len(report.Results) != 1 || report.Stopped == "" || report.Err() == nil || card.Stats().SentFrames > 1 {
		t.Fatalf("%d frames were sent:\n%s", card.Stats().SentFrames, report)
	}
}

func TestACardThatTakesFirstFragments(t *testing.T) {
	t.Parallel()
	card := newCard(t, softnic.Config{FirstFragments: true, NoMatchers: true})
	expect(t, run(t, card.Kernel(), neverExpires), Fail, "fragments_(port|any_port|vxlan)")
}

func TestBetweenTwoPorts(t *testing.T) {
	t.Parallel()
	port := newCard(t, softnic.Config{NoLoopback: true, DEVX: true, Transmit: func([]byte) { t.Error("the port under test sent a frame") }})
	port.SetClockOffset(37 * time.Second)
	peer := newCard(t, softnic.Config{NoLoopback: true, MAC: [6]byte{2, 0, 0, 0, 1, 2}, Transmit: func(frame []byte) { port.Receive(frame) }})
	cfg := Config{Interface: port.Interface(), Simulation: port.Kernel(), Peer: peer.Interface(), PeerSimulation: peer.Kernel(), Timeout: neverExpires}
	report := testutil.Must(Run(t.Context(), cfg))
	expect(t, report, Fail, "")
	expect(t, report, Untried, "")

	port.SetLink(false)
	cfg.Timeout = 100 * time.Millisecond
	if report := testutil.Must(Run(t.Context(), cfg)); len(report.Results) != 1 || !strings.Contains(report.String(), "cabled") {
		t.Errorf("with no cable:\n%s", report)
	}
}

func TestStopsWhenCancelled(t *testing.T) {
	card := newCard(t, softnic.Config{})
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if report, err := Run(ctx, Config{Interface: card.Interface(), Simulation: card.Kernel()}); err != nil || report.Err() == nil || card.Stats().SentFrames > 0 {
		t.Fatal(report, err)
	}
}

// A tamperer changes the core's and the provider's parts of each command.
type tamperer struct {
	sys.Kernel
	change func(command uint8, core, provider []byte)
}

func (k tamperer) Ioctl(fd int, request uint, arg []byte) error {
	const headerSize, attrSize, core, command, provider = 24, 16, 0, 2, 0x1000
	ne, values := binary.NativeEndian, map[uint16][]byte{}
	if isWrite := ne.Uint32(arg[2:]) == 0; isWrite {
		for attr := range slices.Chunk(arg[headerSize:], attrSize) {
			if size := int(ne.Uint16(attr[2:])); size > 8 {
				values[ne.Uint16(attr)] = mem.Slice[byte](uintptr(ne.Uint64(attr[8:])), size)
			} else {
				values[ne.Uint16(attr)] = attr[8:]
			}
		}
		k.change(values[command][0], values[core], values[provider])
	}
	return k.Kernel.Ioctl(fd, request, arg)
}

func TestFaultyCommands(t *testing.T) {
	t.Parallel()
	const createFlow, createTable, rssSize, keyAt, udpSpec = 50, 55, 152, 16, "\x41\x00\x00\x00\x10\x00\x00\x00"
	for fails, change := range map[string]func(command uint8, core, provider []byte){
		"rss_(outer|inner|erspan)": func(_ uint8, _, provider []byte) {
			if len(provider) == rssSize {
				for i := range 40 {
					provider[keyAt+i] ^= byte(i*i*37 + 11)
				}
			}
		},
		"rss_table": func(command uint8, core, _ []byte) {
			if command == createTable && len(core) > 16 { // more than one entry
				slices.Reverse(mem.Cast[uint32](core[8:]))
			}
		},
		"steer_(port|range|vxlan_port|geneve_udp)|fragments_(port|any_port|vxlan)": func(command uint8, core, _ []byte) {
			if at := strings.Index(string(core), udpSpec); command == createFlow && at >= 0 {
				clear(core[at+len(udpSpec):][:8])
			}
		},
	} {
		t.Run(fails, func(t *testing.T) {
			t.Parallel()
			card := newCard(t, softnic.Config{NoMatchers: strings.HasPrefix(fails, "steer")})
			expect(t, run(t, tamperer{card.Kernel(), change}, neverExpires), Fail, fails)
		})
	}
}

func staysHome(frame []byte) bool {
	network := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default).NetworkLayer()
	dst, _ := netip.AddrFromSlice(network.NetworkFlow().Dst().Raw())
	return [6]byte(frame) == [6]byte{2, 0, 0, 0, 0, 2} &&
		(netip.MustParsePrefix("198.18.0.0/15").Contains(dst) || netip.MustParsePrefix("fd00::/8").Contains(dst))
}

// The cable of these cards is bent back into the port, and alters frames on the way.
func TestFaultyFrames(t *testing.T) {
	t.Parallel()
	const ipAt, udpAt = packet.EthernetSize, packet.EthernetSize + packet.IPv4Size
	spoiled := false
	for fails, change := range map[string]func(frame []byte){
		"checksum_bad": func(frame []byte) {
			if be.Uint16(frame[12:]) == packet.TypeIPv4 && frame[ipAt] == 0x45 && frame[ipAt+ipProtocolAt] == packet.ProtoUDP {
				be.PutUint16(frame[ipAt+ipChecksumAt:], 0)
				be.PutUint16(frame[ipAt+ipChecksumAt:], ^packet.Fold(packet.Sum(frame[ipAt:udpAt], 0)))
			}
		},
		"checksum_send": func(frame []byte) {
			if len(frame) == udpAt+packet.UDPSize+payloadSize+1 && !spoiled {
				spoiled = true
				spoil(frame[udpAt+udpChecksumAt:])
			}
		},
	} {
		t.Run(fails, func(t *testing.T) {
			t.Parallel()
			var card *softnic.Card
			card = newCard(t, softnic.Config{NoLoopback: true, Transmit: func(frame []byte) {
				if !staysHome(frame) {
					t.Errorf("a frame is addressed elsewhere: %x", frame)
				}
				change(frame)
				card.Receive(frame)
			}})
			expect(t, run(t, card.Kernel(), neverExpires), Fail, fails)
		})
	}
}

func TestFaultyRepair(t *testing.T) {
	card := newCard(t, softnic.Config{})
	card.Refuse(softnic.QueryQP, unix.EINVAL)
	expect(t, run(t, card.Kernel(), neverExpires), Fail, "recover_send")
}

func TestStuckCounter(t *testing.T) {
	t.Parallel()
	var card *softnic.Card
	card = newCard(t, softnic.Config{NoLoopback: true, Transmit: func(frame []byte) {
		card.Offer(frame, time.Now()) // which does not count a full ring
	}})
	expect(t, run(t, card.Kernel(), defaultTimeout), Fail, "overrun_(port|after_repair)")
}
