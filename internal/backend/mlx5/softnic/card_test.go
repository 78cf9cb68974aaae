package softnic_test

import (
	"net/netip"
	"slices"
	"testing"
	"testing/fstest"
	"time"

	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

func TestLinkChangesAreAnnounced(t *testing.T) {
	testutil.NoLeaks(t)
	card := softnic.New(softnic.Config{MTU: 9000})
	k := card.Kernel()
	seen := make(chan host.Link)
	watch := testutil.Must(card.Watch(host.Links, func(host.Change) { seen <- testutil.Must(k.Links())[0] }))
	card.SetLink(false)
	if l := <-seen; l.Carrier || l.MTU != 9000 || l.Name != card.Interface() {
		t.Errorf("got %+v", l)
	}
	addrs := []netip.Prefix{netip.MustParsePrefix("198.18.1.1/24")}
	card.SetAddrs(addrs)
	if l := <-seen; !slices.Equal(l.Addrs, addrs) {
		t.Errorf("got %+v", l)
	}
	if err := fstest.TestFS(k.Sysfs(), "class/net/"+card.Interface()+"/device/vendor"); err != nil {
		t.Error(err)
	}
	check(watch.Close())
	check(card.Close())
}

func TestOfferCountsNothing(t *testing.T) {
	b := newRig(t, softnic.Config{})
	b.receive(depth)
	offered, received := b.card.Offer(testframe.Spec{}.Build(), time.Now()), b.receive(1)
	counter := testutil.Must(b.Sysfs().Open("class/infiniband/mlx5_0/ports/1/hw_counters/out_of_buffer"))
	text := make([]byte, 2)
	if testutil.Must(counter.Read(text)); offered != softnic.Full || received != softnic.Dropped || string(text) != "1\n" {
		t.Errorf("%v, then %v, and the counter reads %q", offered, received, text)
	}
}

var v6 = netip.MustParseAddrPort("[fd00::1]:1")

// extended puts an extension header into an IPv6 frame.
func extended(kind byte, header ...byte) []byte {
	frame := testframe.Spec{Src: v6}.Build()
	frame[20] = kind
	be.PutUint16(frame[18:], be.Uint16(frame[18:])+uint16(len(header)))
	return slices.Insert(frame, 54, header...)
}

func changed(s testframe.Spec, at int, to ...byte) []byte {
	frame := s.Build()
	copy(frame[at:], to)
	return frame
}

const unsteered, verified, unverified = -1, 7, 3

var parserCases = map[string]struct {
	frame []byte
	want  int // the completion's checksum bits
}{
	"five tags":       {changed(testframe.Spec{VLANs: []uint16{1, 2, 3, 4, 5}}, 16, 0x91, 0), verified},
	"options":         {testframe.Spec{Options: true}.Build(), verified},
	"extensions":      {testframe.Spec{Src: v6, Options: true}.Build(), verified},
	"authentication":  {extended(51, 17, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0), verified},
	"atomic fragment": {extended(44, 17, 0, 0, 0, 0, 0, 0, 9), verified},
	"routing":         {extended(43, 17, 0, 0, 0, 0, 0, 0, 0), unverified},
	"cut short":       {testframe.Spec{Payload: make([]byte, 99)}.Build()[:42], unverified},
	"wrong checksum":  {changed(testframe.Spec{}, 40, 1, 2), unverified},
	"no checksum":     {changed(testframe.Spec{}, 40, 0, 0), verified},
	"wrong header":    {changed(testframe.Spec{}, 22, 1), 5},
	"full GRE":        {testframe.Spec{Tunnel: testframe.GRE, OuterSrc: v6.Addr(), Checksum: true, Key: 1, Sequence: true}.Build(), verified},
	"tagged in GRE":   {testframe.Spec{Tunnel: testframe.GREEthernet, InnerVLAN: 4, Src: v6}.Build(), verified},
	"GRE cut short":   {testframe.Spec{Tunnel: testframe.GRE, Payload: make([]byte, 9)}.Build()[:66], unverified},
	"GRE fragment":    {changed(testframe.Spec{Tunnel: testframe.GRE}, 21, 1), unsteered},
	"inner fragment":  {changed(testframe.Spec{Tunnel: testframe.GRE}, 44, 0x20), unsteered},
	"ERSPAN":          {testframe.Spec{Tunnel: testframe.ERSPAN2}.Build(), unsteered},

	// To the kernel, a rule for any UDP port asks only for the IP protocol.
	"first fragment": {changed(testframe.Spec{}, 20, 0x20), 1},
	"IPv6 fragment":  {extended(44, 17, 0, 0, 1, 0, 0, 0, 9), unverified},
	"half a header":  {testframe.Spec{}.Build()[:41], unverified},
}

func TestParser(t *testing.T) {
	for name, c := range parserCases {
		t.Run(name, func(t *testing.T) {
			b := newRig(t, softnic.Config{})
			check(b.rule(b.rss, uverbs.Match{}.GRE(0, 0, false).UDP(9000), 1))
			got := unsteered
			if b.card.Receive(c.frame) == softnic.Queued {
				e := b.completion(b.rxCQ, 0)
				if got = int(e[28]); !slices.Equal(b.frames.Bytes[:be.Uint32(e[44:])], c.frame) {
					t.Error("the frame was changed")
				}
			}
			if got != c.want {
				t.Errorf("got %d, want %d", got, c.want)
			}
		})
	}
}
