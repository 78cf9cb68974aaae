package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	topic = "feed"
	// kfakeVariable makes this program a broker at the address that it holds.
	kfakeVariable = "MILLRACE_BENCH_KFAKE"
	kfakeReady    = "kfake is ready"
)

func init() {
	address := os.Getenv(kfakeVariable)
	if address == "" {
		return
	}
	listen := func(network, _ string) (net.Listener, error) { return net.Listen(network, address) }
	if _, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.ListenFn(listen), kfake.SeedTopics(4, topic)); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	fmt.Println(kfakeReady)
	_, _ = io.Copy(io.Discard, os.Stdin) // until the benchmark ends
	os.Exit(0)
}

func freeTCPAddress() (string, error) {
	l, err := net.Listen("tcp", netip.AddrPortFrom(loopback, 0).String())
	if err != nil {
		return "", err
	}
	return l.Addr().String(), l.Close()
}

func bareJSON(messages []message) error {
	type line struct {
		Time    time.Time      `json:"time"`
		Flow    string         `json:"flow"`
		Tile    int            `json:"tile"`
		Encap   string         `json:"encap"`
		Src     netip.AddrPort `json:"src"`
		Dst     netip.AddrPort `json:"dst"`
		Len     int            `json:"len"`
		Payload []byte         `json:"payload"`
	}
	f, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	buffer := bufio.NewWriterSize(f, 256<<10)
	encoder := json.NewEncoder(buffer)
	var l line
	for i := range messagesInRound {
		m := &messages[i%len(messages)]
		l = line{m.at.UTC(), "feed", 0, "none", m.src, m.dst, len(m.payload), m.payload}
		if err := encoder.Encode(&l); err != nil {
			return err
		}
	}
	return buffer.Flush()
}

func bareKafka(address string) bareLoop {
	return func(messages []message) error {
		client, err := kgo.NewClient(kgo.SeedBrokers(address), kgo.DefaultProduceTopic(topic))
		if err != nil {
			return err
		}
		defer client.Close()
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		var results kgo.FirstErrPromise
		for i := range messagesInRound {
			m := &messages[i%len(messages)]
			headers := []kgo.RecordHeader{
				{Key: "time", Value: m.at.UTC().AppendFormat(make([]byte, 0, 32), time.RFC3339Nano)},
				{Key: "src", Value: m.src.AppendTo(make([]byte, 0, 24))},
				{Key: "dst", Value: m.dst.AppendTo(make([]byte, 0, 24))},
			}
			client.Produce(ctx, &kgo.Record{Key: m.src.Addr().AppendTo(make([]byte, 0, 16)), Value: m.payload, Headers: headers}, results.Promise())
		}
		return errors.Join(client.Flush(ctx), results.Err())
	}
}

func bareNATS(address string) bareLoop {
	return func(messages []message) error {
		conn, err := nats.Connect(address)
		if err != nil {
			return err
		}
		defer conn.Close()
		msg := &nats.Msg{Subject: topic, Header: nats.Header{"key": {""}, "time": {""}, "src": {""}, "dst": {""}}}
		for i := range messagesInRound {
			m := &messages[i%len(messages)]
			msg.Header["key"][0] = m.src.Addr().String()
			msg.Header["time"][0] = m.at.UTC().Format(time.RFC3339Nano)
			msg.Header["src"][0] = m.src.String()
			msg.Header["dst"][0] = m.dst.String()
			msg.Data = m.payload
			if err := conn.PublishMsg(msg); err != nil {
				return err
			}
		}
		return conn.Flush()
	}
}
