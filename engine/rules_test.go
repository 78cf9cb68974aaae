package engine_test

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

func from(src netip.Addr, port uint16) []byte {
	return testframe.Spec{Src: netip.AddrPortFrom(src, 1000), Dst: netip.AddrPortFrom(netip.MustParseAddr("198.18.0.2"), port)}.Build()
}

func exporter(i int) netip.Addr { return netip.AddrFrom4([4]byte{198, 19, byte(i >> 8), byte(i)}) }

func exporterRules(port uint16, n int) (rules []flow.Rule) {
	for i := range n {
		rules = append(rules, flow.Rule{Port: port, Src: netip.PrefixFrom(exporter(i), 32)})
	}
	return rules
}

func TestExceptionsAddNoRuleToTheCard(t *testing.T) {
	b, nothing := newBench(t, engine.Config{Overlap: engine.OverlapSpecific}), always(func(*tile.Batch) {})
	b.check(b.Start())
	exceptions := testutil.Must(b.AddFlow(engine.FlowConfig{Rules: exporterRules(2055, 200), NewHandler: nothing}))
	alone := b.card.Rules()
	rest := b.add(2055, func(*tile.Batch) {})
	if alone != 200 || b.card.Rules() != 2 || exceptions.Name() != "udp:2055,src=198.19.0.0/32 +199" {
		t.Errorf("%q has %d rules alone, and %d beside udp:2055", exceptions.Name(), alone, b.card.Rules())
	}
	for i := range 250 {
		b.card.Receive(from(exporter(i), 2055))
	}
	b.check(rest.Close())
	for i := range 250 {
		b.card.Receive(from(exporter(i), 2055))
	}
	if s := b.awaitReceived(450); exceptions.Stats().Delivered != 400 || rest.Stats().Delivered != 50 || s.Received != 450 || b.card.Rules() != alone {
		t.Errorf("%+v and %+v of %d, with %d rules", exceptions.Stats(), rest.Stats(), s.Received, b.card.Rules())
	}
}

func TestAWideRuleStaysIfItsExceptionsCannotBeSteered(t *testing.T) {
	b := newBench(t, engine.Config{Overlap: engine.OverlapSpecific})
	b.check(b.Start())
	rest := b.add(2055, func(*tile.Batch) {})
	testutil.Must(b.AddFlow(engine.FlowConfig{Rules: exporterRules(2055, 3), NewHandler: always(func(*tile.Batch) {})}))
	b.card.Refuse(softnic.CreateFlow, unix.ENOSPC)
	if err := rest.Close(); !errors.Is(err, unix.ENOSPC) || len(b.Stats().Flows) != 2 {
		t.Errorf("%v, leaving %v", err, b.Stats().Flows)
	}
	b.card.Refuse(softnic.CreateFlow, 0)
	if b.check(rest.Close()); b.card.Rules() != 3 {
		t.Errorf("%d rules for three exceptions", b.card.Rules())
	}
}

func TestAPacketSaysWhichRuleItMet(t *testing.T) {
	b := newBench(t, engine.Config{Overlap: engine.OverlapSpecific})
	rules := append(exporterRules(2055, 3), flow.MustParse("udp:2000-2100"), flow.MustParse("gre/udp:9000"))
	var batches [][]int
	testutil.Must(b.AddFlow(engine.FlowConfig{Rules: rules, NewHandler: always(func(batch *tile.Batch) {
		var met []int
		for _, p := range batch.Packets() {
			met = append(met, batch.Rule(&p))
		}
		batches = append(batches, met)
	})}))
	for _, frame := range [][]byte{from(exporter(2), 2055), from(exporter(9), 2055), testframe.Spec{Tunnel: testframe.GRE}.Build(), from(exporter(0), 2055), from(exporter(0), 2100)} {
		b.card.Receive(frame)
	}
	b.check(errors.Join(b.Start(), b.Close()))
	if got := fmt.Sprint(batches); got != "[[2 3 4 0 3]]" {
		t.Errorf("got %s", got)
	}
}

func TestRulesThatAreRefused(t *testing.T) {
	rules := func(texts ...string) (rules []flow.Rule) {
		for _, text := range texts {
			rules = append(rules, flow.MustParse(text))
		}
		return rules
	}
	for _, c := range []struct {
		overlap engine.Overlap
		cfg     engine.FlowConfig
		want    string
	}{
		{"", engine.FlowConfig{Rules: rules("udp:1", "udp:1,src=198.18.0.1")}, `overlap = "specific"`},
		{engine.OverlapSpecific, engine.FlowConfig{Rules: rules("udp:0.0.0.0:1", "udp:1,src=0.0.0.0/0")}, "remove one"},
		{"", engine.FlowConfig{Rules: rules("udp:1"), Rule: flow.Rule{Port: 2}}, "both Rule and Rules"},
		{"", engine.FlowConfig{Rules: exporterRules(1, 1<<14+1)}, "the limit is 16384"},
		{"", engine.FlowConfig{Rule: flow.MustParse("udp:1,tile=1")}, "tiles are 0 to 0"},
	} {
		t.Run(c.want, func(t *testing.T) {
			c.cfg.NewHandler = always(func(*tile.Batch) {})
			b := newBench(t, engine.Config{Overlap: c.overlap})
			if _, err := b.AddFlow(c.cfg); !errors.Is(err, engine.ErrConfig) || !strings.Contains(err.Error(), c.want) || b.card.Rules() != 0 {
				t.Errorf("%v, with %d rules", err, b.card.Rules())
			}
		})
	}
}
