// node run_in_web.cjs CASES.json: run each model in onnxruntime-web, and print the outputs as JSON.
const fs = require("node:fs");
const path = require("node:path");
const ort = require("onnxruntime-web");

async function run({ model, data, feed }) {
  const externalData = data ? [{ path: path.basename(data), data: fs.readFileSync(data) }] : [];
  const options = { executionProviders: ["wasm"], externalData };
  const session = await ort.InferenceSession.create(fs.readFileSync(model), options);
  const inputs = {};
  for (const [name, { dtype, shape, items }] of Object.entries(feed)) {
    inputs[name] = new ort.Tensor(dtype, dtype === "int64" ? items.map(BigInt) : items, shape);
  }
  const found = await session.run(inputs);
  return session.outputNames.map((name) => {
    const { type, dims, data } = found[name];
    return { dtype: type, shape: dims, items: Array.from(data, Number) };
  });
}

async function main() {
  ort.env.wasm.numThreads = 1;
  const outputs = {};
  for (const [name, each] of Object.entries(JSON.parse(fs.readFileSync(process.argv[2])))) {
    outputs[name] = await run(each).catch(String);
  }
  console.log(JSON.stringify({ version: `web ${ort.env.versions.web}`, outputs }));
}

main();
