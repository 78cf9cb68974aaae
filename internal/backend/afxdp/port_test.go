package afxdp

import (
	"strings"
	"testing"
)

func TestStrippedTagsAreWarnedOfWithTheSetting(t *testing.T) {
	var card port
	card.Name = "eth3"
	if warning := card.tagWarning(); warning != "" {
		t.Errorf("a card that leaves tags: %s", warning)
	}
	stripping, veth, bond := card, card, card
	stripping.StripsTags, veth.Kind, bond.aggregate = true, "veth", true
	for fix, p := range map[string]port{"ethtool -K eth3 rxvlan off": stripping, "txvlan off": veth, "name one of its members": bond} {
		if warning := p.tagWarning(); !strings.Contains(warning, fix) {
			t.Errorf("%q does not say %q", warning, fix)
		}
	}
}
