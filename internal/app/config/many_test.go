package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestManyUnknownKeysGiveFewErrors(t *testing.T) {
	for _, form := range []string{"k%d = 1\n", "xdp.k%d = 1\n", "[t%d]\n", "[[t%d]]\n", "[[flow]]\nk%d = 1\n"} {
		var text strings.Builder
		for i := range 40_000 {
			fmt.Fprintf(&text, form, i)
		}
		_, err := Parse("m.toml", []byte(text.String()), Flags{})
		if message := fmt.Sprint(err); strings.Count(message, "\n") != maxErrors || !strings.Contains(message, "unknown key") {
			t.Errorf("%q: %.1000s", form, message)
		}
	}
}
