package output

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/millrace-io/millrace/internal/app/units"
)

// An option follows a comma in an output's text.
type option struct {
	name  string
	value string // what stands for the value in messages; empty if it takes none
	kinds []string
	set   func(s *Spec, value string) error
	get   func(s *Spec) (value string, isSet bool)
}

// options are in the order in which Spec.String writes them.
var options = []option{
	toggle("keep-source", "udp", func(s *Spec) *bool { return &s.keepSource }),
	{"ttl", "N", []string{"udp"}, func(s *Spec, value string) (err error) {
		s.ttl, err = parseNumber(value, 0, 255)
		s.hasTTL = true
		return err
	}, func(s *Spec) (string, bool) { return strconv.Itoa(s.ttl), s.hasTTL }},
	{"interface", "IF", []string{"udp"}, func(s *Spec, value string) error {
		s.link = value
		return nil
	}, func(s *Spec) (string, bool) { return s.link, s.link != "" }},

	toggle("decap", "pcap", func(s *Spec) *bool { return &s.decap }),
	{"rotate-size", "SIZE", []string{"pcap"}, func(s *Spec, value string) (err error) {
		s.rotateSize, err = parseSize(value, 1e3, 1<<50)
		return err
	}, func(s *Spec) (string, bool) { return units.FormatSize(s.rotateSize), s.rotateSize != 0 }},
	{"rotate-time", "D", []string{"pcap"}, func(s *Spec, value string) (err error) {
		if s.rotateTime, err = time.ParseDuration(value); err != nil || s.rotateTime < time.Second {
			return errors.New("want a time of 1s or more, such as 30s, 15m or 24h")
		}
		return nil
	}, func(s *Spec) (string, bool) { return formatDuration(s.rotateTime), s.rotateTime != 0 }},
	{"keep", "N", []string{"pcap"}, func(s *Spec, value string) (err error) {
		s.keep, err = parseNumber(value, 1, 1e6)
		return err
	}, func(s *Spec) (string, bool) { return strconv.Itoa(s.keep), s.keep != 0 }},
	toggle("overwrite", "pcap", func(s *Spec) *bool { return &s.overwrite }),

	{"queue", "SIZE", []string{"udp", "pcap"}, func(s *Spec, value string) (err error) {
		if s.queueSize, err = parseSize(value, 1e6, 4<<30); s.queueSize == defaultQueueSize {
			s.queueSize = 0
		}
		return err
	}, func(s *Spec) (string, bool) { return units.FormatSize(s.queueSize), s.queueSize != 0 }},
}

func toggle(name, kind string, field func(*Spec) *bool) option {
	set := func(s *Spec, _ string) error {
		*field(s) = true
		return nil
	}
	return option{name, "", []string{kind}, set, func(s *Spec) (string, bool) { return "", *field(s) }}
}

func (o *option) form() string { return strings.TrimSuffix(o.name+"="+o.value, "=") }

// takeOptions sets the options in text, and returns what comes before them.
func (s *Spec) takeOptions(text string) (target string, err error) {
	fields := strings.Split(text, ",")
	var seen []string
	for _, field := range fields[1:] {
		name, value, hasValue := strings.Cut(field, "=")
		o, err := findOption(s.Kind, name)
		switch {
		case err != nil:
			return "", err
		case slices.Contains(seen, name):
			return "", fmt.Errorf("%s is given twice", name)
		case hasValue != (o.value != "") || hasValue && value == "":
			return "", fmt.Errorf("write %q as %s", field, o.form())
		}
		if err := o.set(s, value); err != nil {
			return "", fmt.Errorf("%s: %w", name, err)
		}
		seen = append(seen, name)
	}
	return fields[0], nil
}

func findOption(kind, name string) (*option, error) {
	var forms []string
	for i := range options {
		if o := &options[i]; slices.Contains(o.kinds, kind) {
			if o.name == name {
				return o, nil
			}
			forms = append(forms, o.form())
		}
	}
	return nil, fmt.Errorf("unknown option %q; %s takes %s", name, kind, strings.Join(forms, ", "))
}

func parseNumber(text string, least, most int) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("want a number from %d to %d", least, most)
	}
	return n, nil
}

func parseSize(text string, least, most int64) (int64, error) {
	n, err := units.ParseSize(text)
	if err == nil && (n < least || n > most) {
		err = fmt.Errorf("want a size from %s to %s", units.FormatSize(least), units.FormatSize(most))
	}
	return n, err
}

// formatDuration writes 1h, not 1h0m0s.
func formatDuration(d time.Duration) string {
	return strings.Replace(strings.Replace(d.String(), "m0s", "m", 1), "h0m", "h", 1)
}

func parseJSON(s *Spec, path string) error {
	s.File = cmp.Or(path, "-")
	return nil
}

func parsePcap(s *Spec, text string) (err error) {
	s.File, err = s.takeOptions(text)
	switch {
	case err != nil:
		return err
	case s.File == "" || strings.HasSuffix(s.File, "/"):
		return errors.New("want pcap:FILE, or pcap:- for standard output")
	case s.File == "-" && (s.rotates() || s.overwrite):
		return errors.New("standard output can be neither rotated nor overwritten; name a file")
	case s.keep != 0 && !s.rotates():
		return errors.New("keep= needs rotate-size= or rotate-time=")
	case s.overwrite && s.rotates():
		return errors.New("rotated files always get new names; leave out overwrite")
	}
	return nil
}

func (s Spec) rotates() bool { return s.rotateSize != 0 || s.rotateTime != 0 }
