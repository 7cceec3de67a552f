"""Make the changes that the user asks for, such as other inputs, another opset or fewer bits."""
