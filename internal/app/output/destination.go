package output

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	maxPool       = 256
	lookupTimeout = 10 * time.Second
)

// The last label of a name has a letter, so 10.1.2 is a mistake and not a name.
var hostName = regexp.MustCompile(`^([\w-]{1,63}\.)*[\w-]*[a-zA-Z][\w-]*\.?$`)

func parseUDP(s *Spec, text string) error {
	target, err := s.takeOptions(text)
	if err != nil {
		return err
	}
	pool := strings.Split(target, "+")
	if len(pool) > maxPool {
		return fmt.Errorf("a pool holds at most %d destinations", maxPool)
	}
	for i := range pool {
		if pool[i], err = s.parseDestination(pool[i]); err != nil {
			return err
		}
		if slices.Contains(pool[:i], pool[i]) {
			return fmt.Errorf("%s is in the pool twice", pool[i])
		}
	}
	slices.Sort(pool)
	s.destinations = strings.Join(pool, "+")
	return nil
}

// parseDestination returns the one spelling of HOST:PORT.
func (s *Spec) parseDestination(text string) (string, error) {
	host, portText, err := net.SplitHostPort(text)
	if err != nil || host == "" {
		return "", errors.New("want udp:HOST:PORT, such as udp:127.0.0.1:2055 or udp:[::1]:2055")
	}
	port, err := parseNumber(portText, 1, 65535)
	if err != nil {
		return "", fmt.Errorf("port %q: %w", portText, err)
	}
	addr, err := netip.ParseAddr(host)
	switch addr = addr.Unmap(); {
	case err != nil && !hostName.MatchString(host):
		return "", fmt.Errorf("%q is neither an address nor a host name", host)
	case err != nil:
		host = strings.ToLower(host)
	case addr.Zone() != "":
		return "", fmt.Errorf("write %%%s as the option interface=%[1]s", addr.Zone())
	default:
		host, err = addr.String(), s.suits(addr)
		if err != nil {
			return "", err
		}
	}
	return net.JoinHostPort(host, strconv.Itoa(port)), nil
}

// suits reports why the options cannot work with an address.
func (s *Spec) suits(addr netip.Addr) error {
	switch {
	case s.hasTTL && s.ttl == 0 && !addr.IsMulticast():
		return errors.New("ttl=0 keeps multicast on this host; a unicast destination needs 1 or more")
	case s.link != "":
		return nil
	case addr.Is6() && (addr.IsLinkLocalUnicast() || addr.IsLinkLocalMulticast() || addr.IsInterfaceLocalMulticast()):
		return fmt.Errorf("%v is link-local; add interface=IF", addr)
	case s.keepSource && addr.IsMulticast():
		return errors.New("keep-source to a multicast group needs interface=IF")
	}
	return nil
}

// pool returns the destinations, of which other kinds than udp have none.
func (s Spec) pool() []string {
	return strings.FieldsFunc(s.destinations, func(r rune) bool { return r == '+' })
}

// resolve returns the addresses that a destination may stand for, lowest first:
// the IPv4 ones, if it has any.
func resolve(destination string) (found []netip.AddrPort, err error) {
	host, portText, _ := net.SplitHostPort(destination) // Parse has checked both
	port, _ := strconv.ParseUint(portText, 10, 16)
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return nil, fmt.Errorf("%w; check the name, or give an address", err)
	}
	for _, addr := range addrs {
		switch addr = addr.Unmap(); addr { // the kernel reads an unspecified address as loopback
		case netip.IPv4Unspecified():
			addr = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		case netip.IPv6Unspecified():
			addr = netip.IPv6Loopback()
		}
		found = append(found, netip.AddrPortFrom(addr, uint16(port)))
	}
	slices.SortFunc(found, netip.AddrPort.Compare)
	is4 := found[0].Addr().Is4()
	return slices.DeleteFunc(found, func(a netip.AddrPort) bool { return a.Addr().Is4() != is4 }), nil
}
