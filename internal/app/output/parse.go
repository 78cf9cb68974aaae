package output

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/app/units"
)

// settings are an output's text, parsed.
type settings struct {
	kind        kind.Kind
	config      kind.Config
	common      kind.Common
	options     []kind.Option // in the order in which they are written
	description kind.Description
}

// newSettings binds a kind's own options, and then those that kinds share.
func newSettings(k kind.Kind) *settings {
	s := &settings{kind: k, config: k.New(), common: kind.Common{QueueSize: queue.DefaultSize, Sample: 1}}
	s.options = s.config.Options()
	if k.Queued {
		s.options = append(s.options, kind.Size("queue", &s.common.QueueSize, 1e6, 4<<30))
	}
	rate := kind.NewOption("rate", "PPS", &s.common.Rate, parseRate, strconv.Itoa)
	name := kind.NewOption("name", "NAME", &s.common.Name, parseName, func(name string) string { return name })
	s.options = append(s.options, kind.Number("sample", &s.common.Sample, 1, 1e9), rate, name)
	return s
}

func parseRate(text string) (int, error) {
	rate, ok := units.ParseRate(text, 1e9)
	if !ok || rate == 0 {
		return 0, errors.New("want a whole number of packets a second from 1 to 1000M, such as 500, 150k or 1.5M")
	}
	return int(rate), nil
}

const maxNameLength = 64

func parseName(name string) (string, error) {
	unprintable := func(r rune) bool { return !unicode.IsPrint(r) }
	if !utf8.ValidString(name) || utf8.RuneCountInString(name) > maxNameLength || strings.ContainsFunc(name, unprintable) {
		return "", fmt.Errorf("want up to %d printable characters", maxNameLength)
	}
	return name, nil
}

func parse(text string) (*settings, error) {
	name := text
	if end := strings.IndexAny(text, ":,"); end >= 0 {
		name = text[:end]
	}
	var forms []string
	for _, k := range kinds {
		if k.Name == name {
			s := newSettings(k)
			return s, s.parse(text)
		}
		forms = append(forms, k.Form)
	}
	return nil, errors.New("want one of " + strings.Join(forms, ", "))
}

// quotable returns what an error may show of a text that is refused. A kind that
// is unknown may be a misspelt one with credentials, or a URL with a password.
func quotable(text string) string {
	end := strings.IndexFunc(text, func(r rune) bool { return !unicode.IsLetter(r) })
	if end < 0 {
		return text
	}
	i := slices.IndexFunc(kinds, func(k kind.Kind) bool { return k.Name == text[:end] })
	switch {
	case i >= 0 && !kinds[i].Credentials, i < 0 && !strings.ContainsAny(text, "@=,"):
		return text
	case text[end] == ':' || text[end] == ',':
		return text[:end+1] + "..."
	}
	return "..."
}

func (s *settings) parse(text string) (err error) {
	head, options := s.splitOptions(text)
	_, target, hasTarget := strings.Cut(head, ":")
	if hasTarget && (target == "" || s.kind.Form == s.kind.Name) {
		return errors.New("want " + s.kind.Form)
	}
	if err := s.setOptions(options); err != nil {
		return err
	}
	s.description, err = s.config.Parse(target)
	return err
}

func (s *settings) splitOptions(text string) (head string, options []string) {
	fields := strings.Split(text, ",")
	first := 1
	if s.kind.CommaInTarget && fields[0] != s.kind.Name {
		first = len(fields)
		for first > 1 && s.indexOf(fields[first-1]) >= 0 {
			first--
		}
	}
	return strings.Join(fields[:first], ","), fields[first:]
}

// indexOf returns the option that a field names, or -1.
func (s *settings) indexOf(field string) int {
	name, _, _ := strings.Cut(field, "=")
	return slices.IndexFunc(s.options, func(o kind.Option) bool { return o.Name == name })
}

func (s *settings) setOptions(fields []string) error {
	given := make([]bool, len(s.options))
	for n, field := range fields {
		name, value, hasValue := strings.Cut(field, "=")
		i := s.indexOf(field)
		if i < 0 && s.kind.Credentials {
			return fmt.Errorf("option %d is unknown (it is not shown, as it may be a secret); %s takes %s", n+1, s.kind.Name, s.optionForms())
		}
		if i < 0 {
			return fmt.Errorf("unknown option %q; %s takes %s", name, s.kind.Name, s.optionForms())
		}
		o := s.options[i]
		if given[i] {
			return fmt.Errorf("%s is given twice", name)
		}
		given[i] = true
		if hasValue != (o.Placeholder != "") || hasValue && value == "" {
			if s.kind.Credentials {
				field = name
			}
			return fmt.Errorf("write %q as %s", field, o.Form())
		}
		if err := o.Set(value); err != nil {
			if s.kind.Credentials {
				err = errors.New(strings.ReplaceAll(err.Error(), strconv.Quote(value), "the value"))
			}
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

func (s *settings) optionForms() string {
	var forms []string
	for _, o := range s.options {
		forms = append(forms, o.Form())
	}
	return strings.Join(forms, ", ")
}

// String returns the one spelling of the settings.
func (s *settings) String() string {
	text := s.kind.Name
	if s.description.Target != "" {
		text += ":" + s.description.Target
	}
	for _, o := range s.options {
		value, isSet := o.Get()
		if isSet && o.Placeholder == "" {
			text += "," + o.Name
		} else if isSet {
			text += "," + o.Name + "=" + value
		}
	}
	return text
}
