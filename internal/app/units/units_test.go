package units

import "testing"

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int64{"0": 0, "4096": 4096, "100MB": 100e6, "64MiB": 64 << 20, "1.5 GB": 1.5e9, "2k": 2000} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("ParseSize(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "MB", "-1", "1,5GB", "10 parsecs", "8EiB", "99999999999999999999"} {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("ParseSize(%q) = %d; want an error", text, got)
		}
	}
}

func FuzzParseSize(f *testing.F) {
	for _, seed := range []string{"0", "1000", "100MB", "64MiB", "1.5 GB", "9223372036854775807"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		n, err := ParseSize(text)
		if err != nil {
			return
		}
		if again, err := ParseSize(FormatSize(n)); again != n || n < 0 || err != nil {
			t.Fatalf("%q is %d, written %q, which is %d, %v", text, n, FormatSize(n), again, err)
		}
	})
}
