package engine

import (
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func pick(random *rand.Rand, from ...string) string { return from[random.IntN(len(from))] }

func randomRule(random *rand.Rand) flow.Rule {
	for {
		text := pick(random, "udp:", "udp:", "gre/udp:") + pick(random, "", "", "0.0.0.0:", "[::]:", "198.18.0.2:") + pick(random, "1", "2", "1-2", "1-3", "*")
		text = pick(random, text, text, text, "gre") + pick(random, "", ",src=0.0.0.0/0", ",src=198.18.0.0/24", ",src=198.18.0.1", ",src=fd00::1") +
			pick(random, "", "", ",vlan=7") + pick(random, "", "", ",key=5") + pick(random, "", "", ",if=a")
		if r, err := flow.Parse(text); err == nil {
			return r
		}
	}
}

// taken lists which of a set of frames, one of each kind that randomRule tells
// apart, some rules take on each of two interfaces.
func taken(frames [][]byte, rules []flow.Rule) (verdicts []bool) {
	for _, name := range []string{"a", "b"} {
		table := classify.New(slices.Collect(entriesOn(name, []*Flow{{rules: rules}})))
		for _, frame := range frames {
			verdicts = append(verdicts, table.Frame(frame, packet.TrustAll, new(packet.Desc)) == drop.None)
		}
	}
	return verdicts
}

func everyKindOfFrame() (frames [][]byte) {
	for _, ends := range [][2]string{{"198.18.0.1", "198.18.0.2"}, {"198.18.0.9", "198.18.0.2"}, {"198.19.0.1", "198.18.0.3"}, {"fd00::1", "fd00::2"}, {"fd00::9", "fd00::2"}} {
		for i := range 4 * 2 * 3 {
			s := testframe.Spec{Src: netip.AddrPortFrom(netip.MustParseAddr(ends[0]), 1000), Dst: netip.AddrPortFrom(netip.MustParseAddr(ends[1]), uint16(1+i%4))}
			s.VLANs = [][]uint16{nil, {7}}[i/4%2]
			s.Tunnel = []testframe.Tunnel{testframe.None, testframe.GRE, testframe.GRE}[i/8]
			s.Key = []uint32{0, 5, 6}[i/8]
			frames = append(frames, s.Build())
		}
	}
	return frames
}

func TestTheUnionTakesWhatItsRulesTake(t *testing.T) {
	random, frames := rand.New(rand.NewPCG(3, 4)), everyKindOfFrame()
	u, steered := union{}, map[flow.Rule]bool{}
	var rules []flow.Rule
	saved := 0
	for range 600 {
		random.Shuffle(len(rules), reflect.Swapper(rules))
		leaving := min(len(rules), random.IntN(3)+len(rules)/10)
		var add []flow.Rule
		for range random.IntN(4) {
			add = append(add, randomRule(random))
		}
		steer, unsteer := u.change(add, rules[:leaving])
		rules = append(rules[leaving:], add...)
		for _, r := range steer {
			steered[r] = true
		}
		for _, r := range unsteer {
			delete(steered, r)
		}
		afresh, _ := union{}.change(rules, nil)
		if len(afresh) != len(steered) || slices.ContainsFunc(afresh, func(r flow.Rule) bool { return !steered[r] }) {
			t.Fatalf("%v are steered as %v, but step by step as %v", rules, afresh, steered)
		}
		if !slices.Equal(taken(frames, rules), taken(frames, afresh)) {
			t.Fatalf("%v take other packets than %v", afresh, rules)
		}
		saved += len(rules) - len(afresh)
	}
	if saved < 600 {
		t.Errorf("only %d rules were covered by others", saved)
	}
}
