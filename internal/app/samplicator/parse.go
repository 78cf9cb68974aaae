package samplicator

import (
	"errors"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/millrace-io/millrace/internal/app/output"
)

const defaultPort = 2000

// A line is SENDER[/MASK]: RECEIVER...
type line struct {
	number    int          // 0 for the receivers on the command line
	senders   netip.Prefix // the zero Prefix is every sender
	receivers []output.Spec
}

// splitLine finds the colon after the sender, which brackets hide in an IPv6 address.
func splitLine(text string) (sender, receivers string, err error) {
	from := 0
	if strings.HasPrefix(text, "[") {
		if from = strings.IndexByte(text, ']'); from < 0 {
			return "", "", errors.New("the sender's [ has no ]")
		}
	} else if first, _, _ := strings.Cut(strings.Fields(text)[0], "/"); strings.Count(first, ":") > 1 && !strings.Contains(first, "[") {
		return "", "", errors.New("an IPv6 sender needs brackets, as in [fd00::]/64: RECEIVER")
	}
	rest, receivers, found := strings.Cut(text[from:], ":")
	if !found {
		return "", "", errors.New("there is no colon after the sender; want SENDER[/MASK]: and then receivers")
	}
	return text[:from] + rest, receivers, nil
}

// parseSender reads ADDRESS[/MASK]. The prefix keeps any bits beyond its length.
func parseSender(text string) (netip.Prefix, error) {
	host, mask, hasMask := strings.Cut(text, "/")
	addr, err := parseAddress(host)
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("the sender %w", err)
	}
	length := addr.BitLen()
	if hasMask {
		if length, err = parseMask(strings.TrimSpace(mask), addr); err != nil {
			return netip.Prefix{}, err
		}
	}
	const mappedBits = 96
	if addr.Is4In6() && length >= mappedBits {
		return netip.PrefixFrom(addr.Unmap(), length-mappedBits), nil
	}
	return netip.PrefixFrom(addr, length), nil
}

func parseAddress(text string) (netip.Addr, error) {
	text = strings.TrimSpace(text)
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		text = text[1 : len(text)-1]
	}
	addr, err := netip.ParseAddr(text)
	if err != nil || addr.Zone() != "" {
		return addr, fmt.Errorf("%.64q is not an address; rules take no host names, so write one such as 198.18.0.1 or [fd00::1]", text)
	}
	return addr, nil
}

func parseMask(text string, addr netip.Addr) (length int, err error) {
	mask, err := netip.ParseAddr(text)
	if err != nil || !mask.Is4() || !addr.Is4() {
		return parseNumber("the prefix length", text, 0, addr.BitLen())
	}
	length, size := net.IPMask(mask.AsSlice()).Size()
	if size == 0 {
		return 0, fmt.Errorf("the mask %v has gaps, and a rule takes only a prefix; write a line for each network", mask)
	}
	return length, nil
}

func parseNumber(what, text string, least, most int) (int, error) {
	n, err := strconv.ParseUint(text, 10, bits.UintSize-1)
	if err != nil || int(n) < least || int(n) > most {
		return 0, fmt.Errorf("%s %.64q must be a number from %d to %d", what, text, least, most)
	}
	return int(n), nil
}

// parsePort also reads a service's name, as getaddrinfo does.
func parsePort(text string) (int, error) {
	if text != "" && text[0] > '9' {
		if port, err := net.LookupPort("udp", text); err == nil && port != 0 {
			return port, nil
		}
	}
	return parseNumber("the port", text, 1, 65535)
}

// parsePorts reads PORT, FIRST-LAST or FIRST+COUNT.
func parsePorts(text string) (first, last int, err error) {
	at := strings.IndexAny(text, "-+")
	if at < 0 || text[0] > '9' {
		first, err = parsePort(text)
		return first, first, err
	}
	if first, err = parsePort(text[:at]); err != nil {
		return 0, 0, err
	}
	if text[at] == '-' {
		last, err = parseNumber("the last port", text[at+1:], first, 65535)
		return first, last, err
	}
	count, err := parseNumber("the count of ports", text[at+1:], 1, 65536-first)
	return first, first + count - 1, err
}

// splitReceiver takes the host from HOST[/PORTS[/FREQUENCY][,TTL]].
func splitReceiver(text string) (host, rest string, err error) {
	host, rest, hasPorts := strings.Cut(text, "/")
	if !hasPorts {
		rest = strconv.Itoa(defaultPort)
	}
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		host = host[1 : len(host)-1]
	}
	// The output's own parser would give a meaning to some of these characters.
	if _, err := netip.ParseAddr(host); host == "" || strings.ContainsAny(host, ",+[]") || err != nil && strings.Contains(host, ":") {
		return "", "", errors.New("want HOST[/PORT[/FREQUENCY][,TTL]], and spaces between receivers")
	}
	return host, rest, nil
}

// parseReceiver returns an output for each of a receiver's ports.
func parseReceiver(text string, keepSource bool) (outputs []output.Spec, err error) {
	host, rest, err := splitReceiver(text)
	if err != nil {
		return nil, err
	}
	rest, ttl, hasTTL := strings.Cut(rest, ",")
	ports, frequency, _ := strings.Cut(rest, "/")
	first, last, err := parsePorts(ports)
	if err != nil {
		return nil, err
	}
	if last-first >= maxReceivers {
		return nil, errTooManyReceivers
	}
	var options string
	if keepSource {
		options += ",keep-source"
	}
	if frequency != "" {
		n, err := parseNumber("the frequency", frequency, 1, 1e9)
		if err != nil {
			return nil, err
		}
		options += fmt.Sprint(",sample=", n)
	}
	if hasTTL {
		n, err := parseNumber("the TTL", ttl, 1, 255)
		if err != nil {
			return nil, err
		}
		options += fmt.Sprint(",ttl=", n)
	}
	for port := first; port <= last; port++ {
		spec, err := output.Parse("udp:" + net.JoinHostPort(host, strconv.Itoa(port)) + options)
		if err != nil {
			return nil, err
		}
		outputs = append(outputs, spec)
	}
	return outputs, nil
}
