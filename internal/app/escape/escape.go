// Package escape keeps text from outside, such as a file's name, from acting on a terminal.
package escape

import (
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Text returns one line of valid UTF-8, with Go's escapes for control characters
// and invalid bytes. Other text stays as it is.
func Text(text string) string {
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		char := text[:size]
		if r == utf8.RuneError && size == 1 || unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control) {
			char = strings.Trim(strconv.Quote(char), `"`)
		}
		out.WriteString(char)
		text = text[size:]
	}
	return out.String()
}

// Layout is Text that keeps line breaks and tabs.
func Layout(text string) string {
	var out strings.Builder
	for {
		i := strings.IndexAny(text, "\n\t")
		if i < 0 {
			return out.String() + Text(text)
		}
		out.WriteString(Text(text[:i]) + text[i:i+1])
		text = text[i+1:]
	}
}

// Error is Text for an error's message. It keeps only the line breaks that come
// just before a wrapped error, as those of errors.Join do.
func Error(err error) string {
	var out strings.Builder
	rest := err.Error()
	for _, inner := range wrapped(err) {
		if inner == nil {
			continue
		}
		before, after, found := strings.Cut(rest, inner.Error())
		if !found {
			continue
		}
		before, newLine := strings.CutSuffix(before, "\n")
		out.WriteString(Text(before))
		if newLine {
			out.WriteByte('\n')
		}
		out.WriteString(Error(inner))
		rest = after
	}
	return out.String() + Text(rest)
}

func wrapped(err error) []error {
	switch err := err.(type) {
	case interface{ Unwrap() []error }:
		return err.Unwrap()
	case interface{ Unwrap() error }:
		return []error{err.Unwrap()}
	}
	return nil
}
