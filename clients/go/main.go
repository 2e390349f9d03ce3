// Calls the models of examples/quickstart. Usage: go run . [HOST:PORT]
package main

//go:generate protoc --proto_path=../../protos --go_out=module=inferlane:. --go-grpc_out=module=inferlane:. inferlane_protocol/inference.proto inferlane_protocol/model_config.proto

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"time"

	"google.golang.org/grpc"

	pb "inferlane/inference"
)

const text = "Hello from inferlane"

func requestFor(model string) *pb.ModelInferRequest {
	yes := &pb.InferParameter{ParameterChoice: &pb.InferParameter_BoolParam{BoolParam: true}}
	return &pb.ModelInferRequest{
		ModelName: model,
		Inputs: []*pb.ModelInferRequest_InferInputTensor{{
			Name:     "TEXT",
			Datatype: "BYTES",
			Shape:    []int64{1},
			Contents: &pb.InferTensorContents{BytesContents: [][]byte{[]byte(text)}},
		}},
		Parameters: map[string]*pb.InferParameter{"triton_enable_empty_final_response": yes},
	}
}

// Outputs are little-endian bytes, and a string follows its 4-byte length.
func show(response *pb.ModelInferResponse) {
	data := response.RawOutputContents[0]
	if response.Outputs[0].Datatype == "BYTES" {
		fmt.Printf("%s: %s\n", response.ModelName, data[4:])
	} else {
		fmt.Printf("%s: %d\n", response.ModelName, int32(binary.LittleEndian.Uint32(data)))
	}
}

// callOnStream sends one request and reads up to its last response. The stream stays open.
func callOnStream(stream pb.GRPCInferenceService_ModelStreamInferClient, model string) error {
	// io.EOF means that the stream has ended, and Recv then says why.
	if err := stream.Send(requestFor(model)); err != nil && err != io.EOF {
		return err
	}
	for {
		message, err := stream.Recv()
		if err != nil {
			return err
		}
		// A request's error comes in a message, since the stream outlives it.
		if message.ErrorMessage != "" {
			return errors.New(message.ErrorMessage)
		}
		response := message.InferResponse
		if len(response.Outputs) > 0 {
			show(response)
		}
		if response.Parameters["triton_final_response"].GetBoolParam() {
			return nil
		}
	}
}

func run(address string) error {
	// The default limit, 4 MiB, is less than one large image.
	anySize := grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32))
	connection, err := grpc.Dial(address, grpc.WithInsecure(), anySize)
	if err != nil {
		return err
	}
	defer connection.Close()
	client := pb.NewGRPCInferenceServiceClient(connection)
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()

	response, err := client.ModelInfer(ctx, requestFor("count_letters"))
	if err != nil {
		return err
	}
	show(response)

	stream, err := client.ModelStreamInfer(ctx)
	if err != nil {
		return err
	}
	for _, model := range []string{"split_words", "word_lengths"} {
		if err := callOnStream(stream, model); err != nil {
			return err
		}
	}
	return stream.CloseSend()
}

func main() {
	address := "localhost:8001"
	if len(os.Args) > 1 {
		address = os.Args[1]
	}
	if err := run(address); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
