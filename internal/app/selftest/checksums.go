package selftest

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/internal/wire/reference"
)

const errNoChecksums = untried("the card offers no checksum offload")

func checksumChecks() (checks []check) {
	for _, depth := range []struct {
		suffix string
		steer  func(*rig) error
		specs  []frameSpec
	}{
		{"", func(*rig) error { return nil }, []frameSpec{plain4, plain6}},
		{"_inner", (*rig).steerInsideGRE, []frameSpec{gre4, gre6, gre4in6, gre6in6}},
	} {
		add := func(name, detail string, test func(*rig, frameSpec) error) {
			checks = append(checks, check{name: name + depth.suffix, setup: threeTiles, run: func(r *rig) (string, error) {
				if err := depth.steer(r); err != nil {
					return "", err
				}
				for _, s := range depth.specs {
					if err := test(r, s); errors.Is(err, errNoChecksums) {
						return "", err
					} else if err != nil {
						return "", fmt.Errorf("%v: %w", s, err)
					}
				}
				return detail, nil
			}})
		}
		add("checksum_good", "right IP and UDP checksums set both bits", checkGoodSums)
		add("checksum_bad", "a wrong IP or UDP checksum clears a bit, and the driver drops the frame", checkBadSums)
		add("checksum_send", "the card wrote the same checksums as software does", checkSendSums)
	}
	return append(checks,
		observation("checksum_zero", observeZeroSum(plain4)),
		observation("checksum_zero6", observeZeroSum(plain6)),
		observation("checksum_outer_ip", observeOuterSum(gre4, packet.EthernetSize+ipChecksumAt)),
		observation("checksum_gre", observeOuterSum(frameSpec{tunnel: reference.GRE, greChecksum: true}, packet.EthernetSize+packet.IPv4Size+packet.GRESize)),
		observation("checksum_pseudo_header", observePseudoHeader),
	)
}

func observation(name string, run func(*rig) (string, error)) check {
	return check{name: name, setup: threeTiles, run: run, observes: true}
}

// vouched reports whether the driver would take the card's word for such a frame.
func (a arrival) vouched(s frameSpec) bool {
	return a.L3OK && a.L4OK && a.Tunnelled == (s.tunnel != reference.None)
}

func (a arrival) bits() string {
	return fmt.Sprintf("l3_ok=%t l4_ok=%t tunnelled=%t", a.L3OK, a.L4OK, a.Tunnelled)
}

func checkGoodSums(r *rig, s frameSpec) error {
	if !r.Caps().Checksums {
		return errNoChecksums
	}
	frame := r.frame(s)
	a := r.one(frame)
	if err := r.delivered(a, frame); err != nil || a.vouched(s) {
		return err
	}
	return fmt.Errorf("right checksums gave %s, so every packet would take the slow path", a.bits())
}

func checkBadSums(r *rig, s frameSpec) error {
	for _, layer := range []string{"UDP", "IP"} {
		frame := r.frame(s)
		if layer == "UDP" {
			spoil(frame.udp()[udpChecksumAt:])
		} else if s.v6 {
			break
		} else {
			spoil(frame.ipv4()[ipChecksumAt:])
		}
		a := r.one(frame)
		if a.vouched(s) || a.payload != nil {
			return fmt.Errorf("a wrong %s checksum passed, with %s", layer, a.bits())
		}
		if err := r.returned(a, frame.bytes); err != nil {
			return fmt.Errorf("with a wrong %s checksum, %w", layer, err)
		}
	}
	return nil
}

func checkSendSums(r *rig, s frameSpec) error {
	for _, size := range []int{payloadSize, payloadSize + 1, 400} {
		frame, finished := r.engineFrame(s, size, r.sender.SendRing(0).Offloads)
		if frame.offload == sendring.NoOffload {
			return errNoChecksums
		}
		if err := r.returned(r.one(frame), finished); err != nil {
			return err
		}
	}
	return nil
}

const neverCame = "the frame did not come back"

func observeZeroSum(s frameSpec) func(*rig) (string, error) {
	return func(r *rig) (string, error) {
		frame := r.frame(s)
		be.PutUint16(frame.udp()[udpChecksumAt:], 0)
		a := r.one(frame)
		switch {
		case !s.v6: // where the checksum is optional
			return "a zero UDP checksum on IPv4 gives " + a.bits(), r.delivered(a, frame)
		case !a.came:
			return neverCame, nil
		case a.payload != nil:
			return "", errors.New("the driver delivered a zero UDP checksum on IPv6")
		}
		return "a zero UDP checksum on IPv6 gives " + a.bits(), nil
	}
}

func observeOuterSum(s frameSpec, fieldAt int) func(*rig) (string, error) {
	return func(r *rig) (string, error) {
		if err := r.steerInsideGRE(); err != nil {
			return "", err
		}
		right, wrong := r.frame(s), r.frame(s)
		spoil(wrong.bytes[fieldAt:])
		if a := r.one(right); !a.vouched(s) {
			return "", untried("even a right one gives " + a.bits())
		}
		switch a := r.one(wrong); {
		case !a.came:
			return neverCame, nil
		case a.payload != nil:
			return "", errors.New("the driver delivered a frame with a wrong checksum")
		case a.vouched(s):
			return "the card's verdict does not cover it: a wrong one gives " + a.bits(), nil
		default:
			return "the card's verdict covers it: a wrong one gives " + a.bits(), nil
		}
	}
}

func observePseudoHeader(r *rig) (string, error) {
	frame, finished := r.engineFrame(plain4, payloadSize, r.sender.SendRing(0).Offloads)
	if frame.offload == sendring.NoOffload {
		return "", errNoChecksums
	}
	be.PutUint16(frame.udp()[udpChecksumAt:], 0)
	switch a := r.one(frame); {
	case !a.came:
		return neverCame, nil
	case bytes.Equal(a.Frame, finished):
		return "send offload does not need the pseudo-header's sum in the field", nil
	}
	return "send offload needs the pseudo-header's sum in the field", nil
}
