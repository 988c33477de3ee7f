// The Go SDK as a benchmark peer. ../harness/processes.py lists the arguments.
package main

import (
	"context"
	"crypto/tls"
	"log"
	"os"
	"strconv"
	"time"

	sb "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
)

var ctx = context.Background()

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// The SDK has no processor and no prefetch, so one loop asks for as many messages as there is room for.
func consume(client *sb.Client, concurrency int, work time.Duration, prefetch int) {
	receiver := must(client.NewReceiverForQueue("bench", nil))
	room := concurrency + prefetch
	waiting, finished := make(chan *sb.ReceivedMessage, room), make(chan struct{}, room)
	for range concurrency {
		go func() {
			for message := range waiting {
				time.Sleep(work)
				check(receiver.CompleteMessage(ctx, message, nil))
				finished <- struct{}{}
			}
		}()
	}
	for {
		for room == 0 || len(finished) > 0 {
			<-finished
			room++
		}
		for _, message := range must(receiver.ReceiveMessages(ctx, room, nil)) {
			room--
			waiting <- message
		}
	}
}

func send(sender *sb.Sender, size int) {
	body := make([]byte, 1024)
	for {
		if size == 1 {
			check(sender.SendMessage(ctx, &sb.Message{Body: body}, nil))
			continue
		}
		batch := must(sender.NewMessageBatch(ctx, nil))
		for range size {
			check(batch.AddMessage(&sb.Message{Body: body}, nil))
		}
		check(sender.SendMessageBatch(ctx, batch, nil))
	}
}

func main() {
	concurrency := must(strconv.Atoi(os.Args[1]))
	work := must(time.ParseDuration(os.Args[2] + "ms"))
	mode, amount := os.Args[3], must(strconv.Atoi(os.Args[4]))
	// The SDK would take the port for a part of the server's name.
	options := &sb.ClientOptions{}
	if os.Getenv("TLS_ADDRESS") != "" {
		options.TLSConfig = &tls.Config{ServerName: "localhost"}
	}
	client := must(sb.NewClientFromConnectionString(os.Getenv("SERVICEBUS_CONNECTION_STRING"), options))
	switch mode {
	case "--prefetch":
		consume(client, concurrency, work, amount)
	case "--send":
		sender := must(client.NewSender("sink", nil))
		for range concurrency {
			go send(sender, amount)
		}
		select {}
	default:
		log.Fatal("unknown mode")
	}
}
