package flow

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

const maxRuleText = 256

// Parse reads a rule's text form, such as "udp:2055", "udp:[ff02::1]:5000" or
// "gre/udp:198.18.0.2:9000,key=7".
func Parse(text string) (Rule, error) {
	if len(text) > maxRuleText {
		return Rule{}, fmt.Errorf("flow rule of %d bytes: the limit is %d", len(text), maxRuleText)
	}
	r, err := parse(text)
	if err == nil {
		err = r.Validate()
	}
	if err != nil {
		return Rule{}, fmt.Errorf("flow rule %q: %w", text, err)
	}
	return r, nil
}

// MustParse is like Parse, but panics on an error. It is for constant rules.
func MustParse(text string) Rule {
	r, err := Parse(text)
	if err != nil {
		panic(err)
	}
	return r
}

func parse(text string) (Rule, error) {
	var r Rule
	parts := strings.Split(text, ",")
	if err := r.parseTarget(strings.ToLower(strings.TrimSpace(parts[0]))); err != nil {
		return r, err
	}
	seen := map[string]bool{}
	for _, option := range parts[1:] {
		name, value, _ := strings.Cut(option, "=")
		name = strings.ToLower(strings.TrimSpace(name))
		if seen[name] {
			return r, fmt.Errorf("%s= is given twice; add a flow for each value", name)
		}
		seen[name] = true
		if err := r.parseOption(name, strings.TrimSpace(value)); err != nil {
			return r, err
		}
	}
	return r, nil
}

func (r *Rule) parseTarget(text string) error {
	for t := GRE; t.known(); t++ {
		if text == t.String() {
			r.Tunnel, r.Everything = t, true
			return nil
		}
		if t.usualPort() != 0 && strings.HasPrefix(text, t.String()+":") {
			return fmt.Errorf("write the outer port as an option, as in %v,port=%d", t, t.usualPort())
		}
		if rest, ok := strings.CutPrefix(text, t.String()+"/"); ok {
			r.Tunnel, text = t, rest
			break
		}
	}
	port, ok := strings.CutPrefix(text, "udp:")
	if !ok {
		return errors.New("want udp:[ADDR:]PORT, TUNNEL/udp:[ADDR:]PORT or TUNNEL, which is gre, erspan, vxlan or geneve")
	}
	if colon := strings.LastIndexByte(port, ':'); colon >= 0 {
		var err error
		if r.Addr, err = parseAddr(port[:colon]); err != nil {
			return err
		}
		port = port[colon+1:]
	}
	return r.parsePorts(port)
}

func (r *Rule) parsePorts(text string) error {
	if text == "*" {
		r.AnyPort = true
		return nil
	}
	firstText, lastText, isRange := strings.Cut(text, "-")
	if !isRange {
		lastText = firstText
	}
	first, firstOK := parsePort(firstText)
	last, lastOK := parsePort(lastText)
	if !firstOK || !lastOK {
		return fmt.Errorf("port %q must be a number from 1 to 65535, a range such as 5000-5010, or *", text)
	}
	r.Port = first
	if last != first {
		r.LastPort = last
	}
	return nil
}

func parsePort(text string) (port uint16, ok bool) {
	n, err := strconv.ParseUint(text, 10, 16)
	return uint16(n), err == nil && n != 0
}

func parseAddr(text string) (netip.Addr, error) {
	bracketed := strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]")
	bare := text
	if bracketed {
		bare = text[1 : len(text)-1]
	}
	a, err := netip.ParseAddr(bare)
	if err != nil || a.Is6() != bracketed {
		return a, fmt.Errorf("%q is not an address; write them as in udp:198.18.0.2:9000 or udp:[fd00::2]:9000", text)
	}
	return a, nil
}

func (r *Rule) parseOption(name, value string) error {
	if name == "if" {
		r.Interface = value
		return validateInterface(value)
	}
	value = strings.ToLower(value)
	switch name {
	case "src":
		if a, err := netip.ParseAddr(value); err == nil && a.Zone() == "" {
			r.Src = netip.PrefixFrom(a, a.BitLen())
		} else if r.Src, err = netip.ParsePrefix(value); err != nil {
			return fmt.Errorf("src=%q must be an address or a prefix, such as 198.18.0.0/24", value)
		}
	case "vlan":
		n, err := strconv.ParseUint(value, 10, 16)
		if err != nil || n == 0 {
			return fmt.Errorf("vlan=%q must be from 1 to %d", value, maxVLAN)
		}
		r.VLAN = uint16(n)
	case "key":
		digits, base := value, 10
		if hex, ok := strings.CutPrefix(value, "0x"); ok {
			digits, base = hex, 16
		}
		n, err := strconv.ParseUint(digits, base, 32)
		if err != nil {
			return fmt.Errorf("key=%q must be a number from 0 to 4294967295", value)
		}
		r.Key, r.HasKey = uint32(n), true
	case "port":
		port, ok := parsePort(value)
		if !ok {
			return fmt.Errorf("port=%q must be a number from 1 to 65535", value)
		}
		if port != r.Tunnel.usualPort() {
			r.OuterPort = port
		}
	case "tile":
		n, err := strconv.ParseUint(value, 10, 16)
		if err != nil {
			return fmt.Errorf("tile=%q must be a tile's number, from 0 to %d", value, maxTile)
		}
		r.Tile, r.HasTile = int(n), true
	case "vni":
		return errors.New("write the VNI as key=N, as in vxlan,key=7")
	default:
		if _, isPort := parsePort(name); isPort {
			return errors.New("a rule has one port or one range, as in udp:5000-5010; write a rule for each of the others")
		}
		return fmt.Errorf("unknown option %q; the options are src=PREFIX, vlan=N, key=N, port=N, if=NAME and tile=N", name)
	}
	return nil
}

// String returns the text form, which Parse reads back to an equal rule, except
// that an OuterPort which is the usual one becomes 0.
func (r Rule) String() string {
	text := r.target()
	if r.Src.IsValid() {
		text += ",src=" + r.Src.String()
	}
	if r.VLAN != 0 {
		text += ",vlan=" + strconv.Itoa(int(r.VLAN))
	}
	if r.HasKey {
		text += ",key=" + strconv.FormatUint(uint64(r.Key), 10)
	}
	if r.TunnelPort() != r.Tunnel.usualPort() {
		text += ",port=" + strconv.Itoa(int(r.OuterPort))
	}
	if r.Interface != "" {
		text += ",if=" + r.Interface
	}
	if r.HasTile {
		text += ",tile=" + strconv.Itoa(r.Tile)
	}
	return text
}

func (r Rule) target() string {
	if r.Everything {
		return r.Tunnel.String()
	}
	text := "udp:"
	if r.Tunnel != NoTunnel {
		text = r.Tunnel.String() + "/" + text
	}
	if r.Addr.Is4() {
		text += r.Addr.String() + ":"
	} else if r.Addr.Is6() {
		text += "[" + r.Addr.String() + "]:"
	}
	if r.AnyPort {
		return text + "*"
	}
	text += strconv.Itoa(int(r.Port))
	if r.LastPort != 0 {
		text += "-" + strconv.Itoa(int(r.LastPort))
	}
	return text
}

// MarshalText implements [encoding.TextMarshaler].
func (r Rule) MarshalText() ([]byte, error) { return []byte(r.String()), r.Validate() }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (r *Rule) UnmarshalText(text []byte) (err error) {
	*r, err = Parse(string(text))
	return err
}
