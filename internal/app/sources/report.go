package sources

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/millrace-io/millrace/internal/app/control"
)

// A Source is what one address has sent to one flow. Its keys never change.
type Source struct {
	Flow    string     `json:"flow"`
	Address netip.Addr `json:"address"`
	Counts
	FirstSeen time.Time `json:"first_seen"`
	LastSeen  time.Time `json:"last_seen"`
	// QuietSeconds is the time since LastSeen.
	QuietSeconds float64 `json:"quiet_seconds"`
	// Steady is set if the source's packets span a second or more.
	Steady bool `json:"steady"`
}

// A Report lists the steady sources and then the others, each the quietest first.
type Report struct {
	Sources []Source `json:"sources"`
	// Untracked has the packets of sources that found no room, or lost their place.
	Untracked Counts `json:"untracked"`
}

// Fetch asks the daemon that listens on a control socket.
func Fetch(ctx context.Context, path string) (Report, error) {
	c, err := control.Call(ctx, path, Command, nil)
	if err != nil {
		return Report{}, err
	}
	defer c.Close()
	var all page
	for {
		m, err := c.Receive()
		if err == io.EOF {
			return newReport(all, time.Now()), nil
		}
		if err != nil {
			return Report{}, err
		}
		m.CloseFiles()
		var p page
		if err := m.Decode(&p); err != nil {
			return Report{}, err
		}
		all.Sources = append(all.Sources, p.Sources...)
		all.Untracked.add(p.Untracked)
	}
}

// newReport adds up the entries that several tiles have for one source.
func newReport(all page, now time.Time) Report {
	byName := func(a, b Source) int { return cmp.Or(strings.Compare(a.Flow, b.Flow), a.Address.Compare(b.Address)) }
	slices.SortFunc(all.Sources, func(a, b Source) int { return cmp.Or(byName(a, b), a.FirstSeen.Compare(b.FirstSeen)) })
	r := Report{Sources: []Source{}, Untracked: all.Untracked}
	for i, s := range all.Sources {
		if i == 0 || byName(s, all.Sources[i-1]) != 0 {
			r.Sources = append(r.Sources, Source{Flow: s.Flow, Address: s.Address, FirstSeen: s.FirstSeen})
		}
		sum := &r.Sources[len(r.Sources)-1]
		sum.add(s.Counts)
		if s.LastSeen.After(sum.LastSeen) {
			sum.LastSeen = s.LastSeen
		}
		sum.QuietSeconds = float64(max(now.Sub(sum.LastSeen), 0).Milliseconds()) / 1000
		sum.Steady = sum.LastSeen.Sub(sum.FirstSeen) >= steadySpan
	}
	slices.SortFunc(r.Sources, func(a, b Source) int {
		switch {
		case a.Steady == b.Steady:
			return cmp.Or(a.LastSeen.Compare(b.LastSeen), byName(a, b))
		case a.Steady:
			return -1
		}
		return 1
	})
	return r
}

// Err is always nil: a quiet source is no failure of the command.
func (Report) Err() error { return nil }

// String returns a table.
func (r Report) String() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "SOURCE\tFLOW\tPACKETS\tBYTES\tSTEADY\tLAST SEEN\tQUIET FOR")
	for _, s := range r.Sources {
		steady := "no"
		if s.Steady {
			steady = "yes"
		}
		name := strconv.Quote(s.Flow) // harmless to a terminal
		fmt.Fprintf(table, "%v\t%s\t%d\t%d\t%s\t%s\t%v\n", s.Address, name[1:len(name)-1], s.Packets, s.Bytes, steady,
			s.LastSeen.Local().Format(time.DateTime), time.Duration(s.QuietSeconds)*time.Second)
	}
	_ = table.Flush() // a Builder cannot fail
	if r.Untracked.Packets > 0 {
		fmt.Fprintf(&text, "%d packets (%d bytes) are from sources for which there was no room; if those are real, raise max_sources\n",
			r.Untracked.Packets, r.Untracked.Bytes)
	}
	return text.String()
}
