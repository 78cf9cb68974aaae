// Package units reads and writes sizes and rates as people do.
package units

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// ParseSize reads a number of bytes, such as 4096, 100MB, 64MiB or 1.5 GB.
func ParseSize(text string) (int64, error) {
	n, err := humanize.ParseBytes(text)
	// The library skips commas, and would read 1,5GB as 15GB.
	if err != nil || n > math.MaxInt64 || strings.Contains(text, ",") {
		return 0, fmt.Errorf("%q is not a size; write one such as 4096, 100MB or 64MiB", text)
	}
	return int64(n), nil
}

// FormatSize returns a short text that ParseSize reads as exactly n.
func FormatSize(n int64) string {
	for _, unit := range []struct {
		name string
		size int64
	}{{"TiB", 1 << 40}, {"TB", 1e12}, {"GiB", 1 << 30}, {"GB", 1e9}, {"MiB", 1 << 20}, {"MB", 1e6}, {"KiB", 1 << 10}, {"kB", 1e3}} {
		if n != 0 && n%unit.size == 0 {
			return strconv.FormatInt(n/unit.size, 10) + unit.name
		}
	}
	return strconv.FormatInt(n, 10)
}

// ParseRate reads a whole number of packets a second, such as 500, 150k or 14.88M, up to most.
func ParseRate(text string, most uint64) (rate uint64, ok bool) {
	if last := len(text) - 1; last > 0 {
		if exponent, ok := map[byte]string{'k': "e3", 'K': "e3", 'M': "e6"}[text[last]]; ok {
			text = text[:last] + exponent
		}
	}
	n, err := strconv.ParseFloat(text, 64)
	if err != nil || n < 0 || n > float64(most) || n != math.Trunc(n) {
		return 0, false
	}
	return uint64(n), true
}
