package kind

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/millrace-io/millrace/internal/app/units"
)

// An Option follows a comma in an output's text. It is bound to a variable,
// whose value at that time is the default.
type Option struct {
	Name string
	// Placeholder stands for the value in messages. It is empty if there is none.
	Placeholder string
	Set         func(value string) error
	// Get returns the value's one spelling, and whether it differs from the default.
	Get func() (value string, isSet bool)
}

// Form returns the option as help shows it.
func (o Option) Form() string { return strings.TrimSuffix(o.Name+"="+o.Placeholder, "=") }

// NewOption binds an option of any type.
func NewOption[T comparable](name, placeholder string, v *T, parse func(string) (T, error), format func(T) string) Option {
	initial := *v
	return Option{
		Name:        name,
		Placeholder: placeholder,
		Set: func(text string) (err error) {
			*v, err = parse(text)
			return err
		},
		Get: func() (string, bool) { return format(*v), *v != initial },
	}
}

// Flag binds an option that takes no value.
func Flag(name string, v *bool) Option {
	return NewOption(name, "", v, func(string) (bool, error) { return true, nil }, func(bool) string { return "" })
}

// Text binds an option that takes any text.
func Text(name, placeholder string, v *string) Option {
	return NewOption(name, placeholder, v, func(s string) (string, error) { return s, nil }, func(s string) string { return s })
}

// Number binds an option that takes a whole number.
func Number(name string, v *int, least, most int) Option {
	return NewOption(name, "N", v, func(text string) (int, error) { return ParseNumber(text, least, most) }, strconv.Itoa)
}

// ParseNumber reads a whole number within limits.
func ParseNumber(text string, least, most int) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("want a number from %d to %d", least, most)
	}
	return n, nil
}

// Size binds an option that takes a number of bytes, with a unit.
func Size(name string, v *int64, least, most int64) Option {
	parse := func(text string) (int64, error) {
		n, err := units.ParseSize(text)
		if err == nil && (n < least || n > most) {
			err = fmt.Errorf("want a size from %s to %s", units.FormatSize(least), units.FormatSize(most))
		}
		return n, err
	}
	return NewOption(name, "SIZE", v, parse, units.FormatSize)
}

// Duration binds an option that takes a length of time.
func Duration(name string, v *time.Duration, least time.Duration) Option {
	parse := func(text string) (time.Duration, error) {
		d, err := time.ParseDuration(text)
		if err != nil || d < least {
			return 0, fmt.Errorf("want a time of %v or more, such as 30s, 15m or 24h", least)
		}
		return d, nil
	}
	return NewOption(name, "D", v, parse, formatDuration)
}

// formatDuration writes 1h, not 1h0m0s.
func formatDuration(d time.Duration) string {
	return strings.Replace(strings.Replace(d.String(), "m0s", "m", 1), "h0m", "h", 1)
}
