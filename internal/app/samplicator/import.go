// Package samplicator converts samplicator's configuration to millrace's.
//
// The facts are those of its read_config.c, and of match_addr_p in samplicate.c.
package samplicator

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/config"
	"github.com/millrace-io/millrace/internal/app/output"
)

const (
	maxErrors    = 10
	maxReceivers = 1024    // of one sender
	maxOutputs   = 100_000 // as written, which is about what fits a configuration file
)

var errTooManyReceivers = fmt.Errorf("a sender would have over %d receivers, which is the limit", maxReceivers)

// Options are what samplicator takes on its command line.
type Options struct {
	Port       string // -p
	Address    string // -s
	Spoof      bool   // -S
	IPv4, IPv6 bool   // -4 and -6
	Buffer     int    // -b
	// Receivers get every packet.
	Receivers []string
}

// A Result is a configuration file, and what its user should know.
type Result struct {
	TOML     string
	Warnings []string
}

type converter struct {
	Options
	name     string
	listen   flow.Rule
	lines    []line
	outputs  int // of all the lines
	warnings []string
	errs     []error
}

// Import converts the text of the file called name. Each error names its line.
func Import(name string, text []byte, o Options) (Result, error) {
	c := &converter{Options: o, name: name}
	flows, err := c.convert(string(config.Normalize(text)))
	if err != nil {
		return Result{}, err
	}
	toml := c.format(flows)
	if _, err := config.Parse("the result", []byte(toml), config.Flags{}); err != nil {
		return Result{}, fmt.Errorf("%s cannot be converted: %w", name, err)
	}
	return Result{toml, c.warnings}, nil
}

func (c *converter) convert(text string) (flows []group, err error) {
	if c.listen, err = c.listenRule(); err != nil {
		return nil, err
	}
	c.fail(0, c.addReceivers(line{}, c.Receivers))
	for i, text := range strings.Split(text, "\n") {
		text, _, _ = strings.Cut(text, "#")
		if text = strings.TrimSpace(text); text != "" {
			c.fail(i+1, c.addLine(i+1, text))
		}
		if len(c.errs) >= maxErrors {
			c.errs = append(c.errs, fmt.Errorf("%s: stopped after %d errors", c.name, maxErrors))
			break
		}
	}
	if len(c.errs) > 0 {
		return nil, errors.Join(c.errs...)
	}
	if len(c.lines) == 0 {
		var reasons []error
		for _, warning := range c.warnings {
			reasons = append(reasons, errors.New(warning))
		}
		reasons = append(reasons, errors.New(c.name+": nothing would be forwarded; want lines such as 198.18.0.0/24: 198.18.1.10/2055"))
		return nil, errors.Join(reasons...)
	}
	return c.group()
}

// listenRule returns the rule for all that samplicator's socket would receive.
func (c *converter) listenRule() (rule flow.Rule, err error) {
	port := defaultPort
	if c.Port != "" {
		if port, err = parsePort(c.Port); err != nil {
			return rule, fmt.Errorf("-p: %w", err)
		}
	}
	rule.Port = uint16(port)
	switch {
	case c.IPv4 && c.IPv6:
		return rule, errors.New("-4 and -6 exclude each other; give one")
	case c.Address != "":
		addr, err := parseAddress(c.Address)
		if err != nil {
			return rule, fmt.Errorf("-s: %w", err)
		}
		rule.Addr = addr.Unmap()
		if c.IPv4 && rule.Addr.Is6() || c.IPv6 && rule.Addr.Is4() {
			return rule, fmt.Errorf("-s %v is not of the family that -4 or -6 asks for", addr)
		}
		if rule.Addr == netip.IPv6Unspecified() && !c.IPv6 { // such a socket takes IPv4 too
			rule.Addr = netip.Addr{}
		}
	case c.IPv4:
		rule.Addr = netip.IPv4Unspecified()
	case c.IPv6:
		rule.Addr = netip.IPv6Unspecified()
	}
	return rule, nil
}

func (c *converter) place(number int) string {
	if number == 0 {
		return "the command line"
	}
	return fmt.Sprintf("%s:%d", c.name, number)
}

func (c *converter) errorAt(number int, err error) error {
	return fmt.Errorf("%s: %w", c.place(number), err)
}

func (c *converter) fail(number int, err error) {
	if err != nil {
		c.errs = append(c.errs, c.errorAt(number, err))
	}
}

func (c *converter) warn(number int, format string, args ...any) {
	c.warnings = append(c.warnings, c.place(number)+": "+fmt.Sprintf(format, args...))
}

func (c *converter) addLine(number int, text string) error {
	sender, receivers, err := splitLine(text)
	if err != nil {
		return err
	}
	prefix, err := parseSender(sender)
	if err != nil {
		return err
	}
	l := line{number: number, senders: prefix}
	switch addr := prefix.Addr(); {
	case strings.TrimSpace(receivers) == "":
		c.warn(number, "left out, as it has no receiver; in samplicator too it keeps no other line from applying")
		return nil
	case addr == netip.IPv4Unspecified(), addr.Is6() && prefix.Bits() == 0:
		l.senders = netip.Prefix{}
		if prefix.Bits() > 0 && prefix.Bits() < 32 {
			c.warn(number, "%v takes every sender, as samplicator ignores the mask of 0.0.0.0", prefix)
		}
	case prefix != prefix.Masked():
		c.warn(number, "left out, as samplicator matches nothing with %v, which has bits beyond its mask; you may have meant %v", prefix, prefix.Masked())
		return nil
	case c.listen.Addr.IsValid() && c.listen.Addr.Is4() != addr.Is4():
		c.warn(number, "left out, as nothing from %v can come to %v", prefix, c.listen.Addr)
		return nil
	}
	return c.addReceivers(l, strings.Fields(receivers))
}

func (c *converter) addReceivers(l line, receivers []string) error {
	for _, text := range receivers {
		outputs, err := parseReceiver(text, c.Spoof)
		if err != nil {
			return fmt.Errorf("the receiver %.80q: %w", text, err)
		}
		l.receivers = append(l.receivers, outputs...)
		if err := c.countOutputs(l.receivers, len(outputs)); err != nil {
			return err
		}
	}
	if len(l.receivers) > 0 {
		c.lines = append(c.lines, l)
	}
	return nil
}

// countOutputs holds one sender's outputs, and the total, to their limits.
func (c *converter) countOutputs(ofSender []output.Spec, added int) error {
	c.outputs += added
	if c.outputs > maxOutputs {
		return fmt.Errorf("there would be over %d outputs in all, which is the limit", maxOutputs)
	}
	if len(ofSender) > maxReceivers {
		return errTooManyReceivers
	}
	return nil
}
