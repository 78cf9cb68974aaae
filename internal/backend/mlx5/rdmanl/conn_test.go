package rdmanl

import (
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/host"
)

func dial(t testing.TB) (*softnic.Card, *Conn) {
	card := softnic.New(softnic.Config{})
	conn, err := Dial(card.Kernel())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := errors.Join(conn.Close(), card.Close()); err != nil {
			t.Error(err)
		}
	})
	return card, conn
}

func TestDeviceZero(t *testing.T) {
	card, conn := dial(t)
	card.SetOutOfBuffer(25)
	ports, err := conn.Ports()
	if err != nil || !reflect.DeepEqual(ports, []Port{{"mlx5_0", 0, 1, 2}}) {
		t.Fatalf("ports %+v, %v", ports, err)
	}
	if node, err := conn.Node(ports[0]); err != nil || node != (Node{"uverbs0", unix.Mkdev(231, 192), 1, DriverMLX5}) {
		t.Errorf("node %+v, %v", node, err)
	}
	if counters, err := conn.PortCounters(ports[0]); err != nil || counters["out_of_buffer"] != 25 || len(counters) != 3 {
		t.Errorf("counters %v, %v", counters, err)
	}
	card.Remove()
	if _, err := conn.PortCounters(ports[0]); !errors.Is(err, unix.EINVAL) || !strings.Contains(err.Error(), "counters of mlx5_0") {
		t.Errorf("after removal: %v", err)
	}
}

// A parrot gives the same replies to every request.
type parrot []netlink.Message

func (p parrot) Execute(netlink.Message) ([]netlink.Message, error) { return p, nil }
func (parrot) Close() error                                         { return nil }

func TestBadRepliesAreErrors(t *testing.T) {
	for name, replies := range map[string]parrot{
		"none": {}, "two": {{}, {}},
		"cut short":     {{Data: []byte{12, 0, attrChardevABI, 0, 1}}},
		"wrong size":    {{Data: []byte{8, 0, attrChardevABI, 0, 1, 0, 0, 0}}},
		"broken inside": {{Data: []byte{8, 0, attrCounters, 0, 99, 0, attrCounter, 0}}},
	} {
		if node, err := (&Conn{replies}).Node(Port{}); err == nil {
			t.Errorf("%s: got %+v", name, node)
		}
	}
}

// A recorder adds the card's replies to a fuzz target's seeds.
type recorder struct {
	host.Netlink
	f *testing.F
}

func (r recorder) Execute(m netlink.Message) ([]netlink.Message, error) {
	replies, err := r.Netlink.Execute(m)
	for _, reply := range replies {
		r.f.Add(reply.Data, uint8(1))
	}
	return replies, err
}

func askEverything(c *Conn, p Port) {
	_, _ = c.Ports()
	_, _ = c.Node(p)
	_, _ = c.PortCounters(p)
}

func FuzzReplies(f *testing.F) {
	_, conn := dial(f)
	askEverything(&Conn{recorder{conn, f}}, Port{Number: 1})
	f.Add([]byte{16, 0, attrCounterSets, 0, 12, 0, attrCounterSet, 0, 8, 0, attrCounterSetID, 0, 0, 0, 0, 0}, uint8(1))
	f.Fuzz(func(t *testing.T, data []byte, n uint8) {
		replies := make(parrot, n%3)
		for i := range replies {
			replies[i].Data = data
		}
		c := &Conn{replies}
		askEverything(c, Port{})
		set, err := c.BindQP(Port{}, 1)
		if err != nil {
			return
		}
		if _, _ = set.Read(); len(replies) != 1 || set.Unbind() != nil {
			t.Errorf("%d replies passed for a bind but not for an unbind", len(replies))
		}
	})
}
