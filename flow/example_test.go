package flow_test

import (
	"fmt"
	"log"

	"github.com/millrace-io/millrace/flow"
)

func ExampleParse() {
	rule, err := flow.Parse("gre/udp:198.18.0.2:9000,key=7")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(rule.Tunnel, rule.Addr, rule.Port, rule.Key)
	// Output: gre 198.18.0.2 9000 7
}

func ExampleRule_Overlaps() {
	netflow := flow.Rule{Port: 2055}
	for _, other := range []string{"udp:127.0.0.1:2055", "udp:*", "gre/udp:2055"} {
		fmt.Println(netflow, other, netflow.Overlaps(flow.MustParse(other)))
	}
	// Output:
	// udp:2055 udp:127.0.0.1:2055 true
	// udp:2055 udp:* true
	// udp:2055 gre/udp:2055 false
}
