package classify

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/millrace-io/millrace/flow"
)

func host(n int) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}) }

// crowds make the nth of many rules that do not overlap.
var crowds = map[string]func(n int) flow.Rule{
	"ports":     func(n int) flow.Rule { return flow.Rule{Port: uint16(1 + n)} },
	"ranges":    func(n int) flow.Rule { return flow.Rule{Port: uint16(1 + 3*n), LastPort: uint16(3 + 3*n)} },
	"wide":      func(n int) flow.Rule { return flow.Rule{Port: 9, LastPort: 60008, Addr: host(n)} },
	"addresses": func(n int) flow.Rule { return flow.Rule{Port: 9, Addr: host(n)} },
	"sources":   func(n int) flow.Rule { return flow.Rule{Port: 9, Src: netip.PrefixFrom(host(n), 32)} },
}

func crowdOf(rule func(int) flow.Rule, size int) (entries []Entry) {
	for n := range size {
		entries = append(entries, Entry{rule(n), uint16(n % MaxFlows)})
	}
	return entries
}

func TestGrowAndShrink(t *testing.T) {
	const size, kept = MaxFlows + 100, 50
	for name, rule := range crowds {
		entries := crowdOf(rule, size)
		full := New(entries)
		editor := full.Edit()
		for _, e := range entries[kept:] {
			editor.Remove(e)
		}
		few := editor.Table()
		for n, e := range entries {
			d := Datagram{Src: host(n), Dst: host(n), Port: e.Rule.Port}
			id, ok := full.Find(&d)
			if _, stays := few.Find(&d); !ok || id != e.Flow || stays != (n < kept) {
				t.Fatalf("%s: %v went to %d, %v; still there: %v", name, e, id, ok, stays)
			}
		}
		if len(few.hash.pages) > len(full.hash.pages)/8 {
			t.Errorf("%s: %d of %d pages are left", name, len(few.hash.pages), len(full.hash.pages))
		}
	}
}

func TestTheLimitOnRanges(t *testing.T) {
	editor := tableOfText("udp:* udp:1000").Edit()
	for n := range uint16(MaxRanges + 1) {
		if editor.Err() != nil {
			t.Fatalf("after %d ranges: %v", n, editor.Err())
		}
		// The widest come last, so that only the middle of each meets the others.
		editor.Add(Entry{Rule: flow.Rule{Port: 999 - n, LastPort: 1001 + n}})
		editor.Add(Entry{Rule: flow.Rule{Port: 999 - n, LastPort: 1001 + n, VLAN: 1}})
	}
	if editor.Err() == nil {
		t.Error("one range too many went unnoticed")
	}
}

// BenchmarkEdit checks for an overlap, adds a rule and removes it, beside others.
func BenchmarkEdit(b *testing.B) {
	for name, rule := range crowds {
		for _, size := range []int{0, 2000, 16000} {
			b.Run(fmt.Sprintf("%s/%d", name, size), func(b *testing.B) {
				table := New(crowdOf(rule, size))
				b.ReportAllocs()
				for i := 0; b.Loop(); i++ {
					entry := Entry{Rule: rule(size + i%1000)}
					editor := table.Edit()
					if _, ok := editor.Overlapping(entry.Rule); ok {
						b.Fatal("the new rule overlaps")
					}
					editor.Add(entry)
					editor = editor.Table().Edit()
					editor.Remove(entry)
					table = editor.Table()
				}
			})
		}
	}
}
