package output

import (
	"slices"
	"strings"

	"github.com/millrace-io/millrace/internal/app/output/jsonl"
	"github.com/millrace-io/millrace/internal/app/output/kafka"
	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/memif"
	"github.com/millrace-io/millrace/internal/app/output/nats"
	"github.com/millrace-io/millrace/internal/app/output/netdev"
	"github.com/millrace-io/millrace/internal/app/output/pcap"
	"github.com/millrace-io/millrace/internal/app/output/stream"
	"github.com/millrace-io/millrace/internal/app/output/udp"
)

// kinds is the one place that knows every kind. Parsing and help follow from it.
var kinds = []kind.Kind{
	kind.Simple("count", newCount),
	kind.Simple("verify", newVerify),
	kind.Simple("echo", newEcho),
	jsonl.Kind,
	pcap.Kind,
	udp.Kind,
	stream.Kind,
	kafka.Kind,
	nats.Kind,
	memif.Kind,
	netdev.Kind,
}

// Help is the help text of the --output flag.
var Help = help()

func help() string {
	lines := []string{"send every flow to an `output` (repeatable; count by default; a FILE of - is standard output):"}
	for _, k := range kinds {
		line := k.Form
		for _, o := range newSettings(k).options {
			line += "[," + o.Form() + "]"
		}
		lines = append(lines, line)
	}
	return strings.Join(lines, "\n")
}

// Vocabulary lists the names of the kinds, and of their options.
func Vocabulary() (kindNames, optionNames []string) {
	for _, k := range kinds {
		kindNames = append(kindNames, k.Name)
		for _, o := range newSettings(k).options {
			optionNames = append(optionNames, o.Name)
		}
	}
	slices.Sort(optionNames)
	return kindNames, slices.Compact(optionNames)
}

// EventKinds lists what outputs pass to Env.Event.
func EventKinds() (events []string) {
	for _, k := range kinds {
		events = append(events, k.Events...)
	}
	slices.Sort(events)
	return slices.Compact(events)
}
