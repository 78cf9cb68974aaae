package tile_test

import (
	"fmt"
	"log"
	"net"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/tile"
)

// serve runs a handler on a loopback address, and connects a client to it.
func serve(address string, handler tile.Handler) (*engine.Engine, net.Conn) {
	e, err := engine.Open(engine.Config{})
	if err != nil {
		log.Fatal(err)
	}
	_, err = e.AddFlow(engine.FlowConfig{Rule: flow.MustParse("udp:" + address), NewHandler: func(int) tile.Handler { return handler }})
	if err != nil {
		log.Fatal(err)
	}
	if err := e.Start(); err != nil {
		log.Fatal(err)
	}
	client, err := net.Dial("udp", address)
	if err != nil {
		log.Fatal(err)
	}
	return e, client
}

func ExampleBatch_Reply() {
	e, client := serve("127.0.0.1:29002", func(b *tile.Batch) {
		packets := b.Packets()
		for i := range packets {
			_ = b.Reply(&packets[i], packets[i].Payload()) // the engine counts a failure
		}
	})
	defer e.Close()
	defer client.Close()

	fmt.Fprint(client, "echo")
	answer := make([]byte, 100)
	n, err := client.Read(answer)
	fmt.Println(string(answer[:n]), err)
	// Output: echo <nil>
}

func ExampleBatch_Keep() {
	kept := make(chan tile.Kept, 1024) // as large as KeepLimit, so the tile never waits
	e, client := serve("127.0.0.1:29003", func(b *tile.Batch) {
		packets := b.Packets()
		for i := range packets {
			if k, ok := b.Keep(&packets[i]); ok {
				kept <- k
			}
		}
	})
	defer client.Close()

	fmt.Fprint(client, "still here")
	k := <-kept
	e.Close() // a kept packet outlives even its engine
	fmt.Println(string(k.Payload()))
	tile.Release(k)
	// Output: still here
}
