package engine_test

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"log"
	"net"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/tile"
)

func Example() {
	e, err := engine.Open(engine.Config{}) // name an Interface to bypass the kernel
	if err != nil {
		log.Fatal(err)
	}
	defer e.Close()

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	_, err = e.AddFlow(engine.FlowConfig{
		Rule: flow.MustParse("udp:127.0.0.1:29001"),
		NewHandler: func(tileID int) tile.Handler {
			return func(b *tile.Batch) {
				packets := b.Packets()
				for i := range packets {
					fmt.Printf("%q to %v\n", packets[i].Payload(), packets[i].Dst())
				}
				stop()
			}
		},
	})
	if err != nil {
		log.Fatal(err)
	}

	sender, err := net.Dial("udp", "127.0.0.1:29001")
	if err != nil {
		log.Fatal(err)
	}
	defer sender.Close()
	fmt.Fprint(sender, "hello") // it waits in a queue until Run

	if err := e.Run(ctx); err != nil {
		log.Fatal(err)
	}
	fmt.Println(e.Stats().Delivered, "delivered by", e.Info().Backend)
	// Output:
	// "hello" to 127.0.0.1:29001
	// 1 delivered by socket
}

func ExampleEngine_ListenPacket() {
	e, err := engine.Open(engine.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer e.Close()
	if err := e.Start(); err != nil {
		log.Fatal(err)
	}
	conn, err := e.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go func() { // any code that was written for a net.PacketConn
		b := make([]byte, 1500)
		for {
			n, from, err := conn.ReadFrom(b)
			if err != nil {
				return
			}
			if _, err := conn.WriteTo(bytes.ToUpper(b[:n]), from); err != nil {
				log.Print(err)
			}
		}
	}()

	client, err := net.Dial("udp", conn.LocalAddr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	fmt.Fprintln(client, "hello")
	var answer string
	if _, err := fmt.Fscanln(bufio.NewReader(client), &answer); err != nil {
		log.Fatal(err)
	}
	fmt.Println(answer)
	// Output: HELLO
}
