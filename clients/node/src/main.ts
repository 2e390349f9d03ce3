// Calls the models of examples/quickstart. Usage: npm start -- [HOST:PORT]

import path from "node:path";

import * as grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

import type { ProtoGrpcType } from "./generated/inference";
import type { GRPCInferenceServiceClient } from "./generated/inference/GRPCInferenceService";
import type { ModelInferRequest } from "./generated/inference/ModelInferRequest";
import type { ModelInferResponse__Output as Response } from "./generated/inference/ModelInferResponse";
import type { ModelStreamInferResponse__Output as Streamed } from "./generated/inference/ModelStreamInferResponse";

const TEXT = "Hello from inferlane";
const TIMEOUT_MS = 30_000;

function connect(address: string): GRPCInferenceServiceClient {
  // These options must match those that `npm run generate` gives the types.
  const definition = loadSync("inferlane_protocol/inference.proto", {
    includeDirs: [path.join(__dirname, "../../../protos")],
    longs: Number,
    defaults: true,
    oneofs: true,
  });
  const { inference } = grpc.loadPackageDefinition(definition) as unknown as ProtoGrpcType;
  return new inference.GRPCInferenceService(address, grpc.credentials.createInsecure(), {
    "grpc.max_receive_message_length": -1, // the default, 4 MiB, is less than one large image
  });
}

function requestFor(modelName: string): ModelInferRequest {
  const contents = { bytesContents: [Buffer.from(TEXT)] };
  return {
    modelName,
    inputs: [{ name: "TEXT", datatype: "BYTES", shape: [1], contents }],
    parameters: { triton_enable_empty_final_response: { boolParam: true } },
  };
}

// Outputs are little-endian bytes, and a string follows its 4-byte length.
function print({ modelName, outputs, rawOutputContents: [data] }: Response): void {
  const value = outputs[0].datatype === "BYTES" ? data.toString("utf8", 4) : data.readInt32LE();
  console.log(`${modelName}: ${value}`);
}

function callOnce(client: GRPCInferenceServiceClient, model: string): Promise<Response> {
  const options = { deadline: Date.now() + TIMEOUT_MS };
  return new Promise((resolve, reject) => {
    client.modelInfer(requestFor(model), options, (error, response) =>
      response ? resolve(response) : reject(error),
    );
  });
}

// One stream carries every request, and each is sent when the one before has been answered.
async function callOnStream(client: GRPCInferenceServiceClient, models: string[]): Promise<void> {
  const stream = client.modelStreamInfer({ deadline: Date.now() + TIMEOUT_MS });
  const waiting = models.map(requestFor);
  const sendNext = () => (waiting.length ? stream.write(waiting.shift()!) : stream.end());
  sendNext();
  try {
    for await (const { errorMessage, inferResponse } of stream as AsyncIterable<Streamed>) {
      // A request's error comes in a message, since the stream outlives it.
      if (errorMessage || !inferResponse) throw new Error(errorMessage);
      if (inferResponse.outputs.length) print(inferResponse);
      if (inferResponse.parameters.triton_final_response?.boolParam) sendNext();
    }
  } finally {
    stream.cancel();
  }
}

async function main(address = "localhost:8001"): Promise<void> {
  const client = connect(address);
  try {
    print(await callOnce(client, "count_letters"));
    await callOnStream(client, ["split_words", "word_lengths"]);
  } finally {
    client.close();
  }
}

main(process.argv[2]).catch((error: Error) => {
  console.error(error.message);
  process.exitCode = 1;
});
