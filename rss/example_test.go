package rss_test

import (
	"fmt"
	"log"
	"net/netip"

	"github.com/millrace-io/millrace/rss"
)

// With a known key, a program can tell how a card will spread its senders.
func Example() {
	var key rss.Key
	if err := key.UnmarshalText([]byte("6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa")); err != nil {
		log.Fatal(err)
	}
	table, err := rss.NewTable(4, 512)
	if err != nil {
		log.Fatal(err)
	}
	var senders [4]int
	for port := range uint16(1024) {
		src := netip.AddrPortFrom(netip.MustParseAddr("198.18.0.1"), 32768+port)
		senders[table.Tile(key.Hash(src, netip.MustParseAddrPort("198.18.0.2:9000")))]++
	}
	fmt.Println(senders)
	// Output: [256 256 256 256]
}
