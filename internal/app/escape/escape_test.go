package escape

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

func TestEscapes(t *testing.T) {
	joined := errors.Join(fmt.Errorf("a\nb: %w", io.EOF), errors.New("c\nd"))
	for _, c := range [][2]string{
		{Text("a\x1b[2J\n\xff\u009b\u202e"), `a\x1b[2J\n\xff\u009b\u202e`},
		{Text("é \"界\"\u3000\\\ufffd"), "é \"界\"\u3000\\\ufffd"},
		{Layout("a\tb\r\nc\x7f"), "a\tb\\r\nc\\x7f"},
		{Error(fmt.Errorf("x: %w; y\n", joined)), "x: a\\nb: EOF\nc\\nd; y\\n"},
	} {
		if c[0] != c[1] {
			t.Errorf("%q, want %q", c[0], c[1])
		}
	}
}

func FuzzText(f *testing.F) {
	f.Add("a\x1b]0;title\a\xc2\n")
	f.Fuzz(func(t *testing.T, text string) {
		got := Text(text)
		if !utf8.ValidString(got) || strings.ContainsFunc(got, unicode.IsControl) || Text(got) != got {
			t.Errorf("%q became %q", text, got)
		}
	})
}
